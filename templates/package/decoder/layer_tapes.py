"""A whole layer's forward, replayed for as long as its modules stay as they were.

The host limits `generate` and a small model's training, and much of its time would go to the
Python code between the launches. The cache's update, attention and autograd nodes are still called.
"""

import functools
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .._support.runtime import autocast_dtype, is_transforming, recording, use_kernel
from .._support.stock import is_intercepted, vouched
from .memo import Slot

_CACHES = "transformers.cache_utils"
# Recording doesn't pay if lengths vary. With checkpointing, each step's length is seen twice.
# A prefill's tape pays for itself in about ten replays.
_TRAINING_REPEATS, _PREFILL_REPEATS = 2, 8
_LARGEST_PREFILL = 2**22  # elements of the input. A tape holds all its temporaries at once


def replayed_layer(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a Layout's forward, which may depend on its arguments and its modules alone."""

    @functools.wraps(forward)
    def call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_transforming() or is_intercepted():
            return forward(layer, *args, **kwargs)
        slot = vars(layer).get("_slot")
        if slot is None:
            slot = vars(layer)["_slot"] = Slot()
        x, *others = *args, *kwargs.values()
        is_worthwhile, memo = _is_worth_a_tape(slot, x), slot.current(layer)
        if memo is None:
            return forward(layer, *args, **kwargs)
        outer, vouched.passed = vouched.passed, memo.passed
        try:
            can_replay = is_worthwhile and memo.tapes is not None and (memo.tapes or use_kernel(x))
            if can_replay and (found := _split_arguments(others)):
                kinds, angles, unseen = found
                tensors = [x, *angles, *map(dict.get, memo.weight_tables, memo.weight_names)]
                run = functools.partial(_watching_caches, forward, layer, args, kwargs)
                return memo.tapes.run(run, (autocast_dtype(x), *kinds, *kwargs), tensors, unseen)
            return forward(layer, *args, **kwargs)
        finally:
            vouched.passed = outer

    vars(call)["steps_before_replay"] = _TRAINING_REPEATS + 1  # for `kernelgen check`
    return call


def _split_arguments(arguments: list[Any]) -> Optional[tuple[list, list, list]]:
    """Split the arguments into types, cos and sin, and masks or caches. None if one is unknown."""
    kinds, angles, unseen = [], [], []
    for value in arguments:
        kind: Any = type(value)
        if value is None or kind is bool:
            kind = value
        elif kind is Tensor or kind.__module__ == _CACHES:
            unseen.append(value)
        elif kind is tuple and [*map(type, value)] == [Tensor, Tensor]:  # cos and sin
            angles += value
        else:
            return None
        kinds.append(kind)
    return kinds, angles, unseen


def _watching_caches(forward: Any, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    def watched(value: Any) -> Any:
        is_cache = recording.recorder is not None and type(value).__module__ == _CACHES
        return recording.recorder.stand_in(value, "update") if is_cache else value

    named = {name: watched(value) for name, value in kwargs.items()}
    return forward(layer, *map(watched, args), **named)


def _is_worth_a_tape(slot: Slot, x: Any) -> bool:
    if type(x) is not Tensor or x.ndim != 3:
        return False
    is_inference = not torch.is_grad_enabled()
    if is_inference and x.shape[1] == 1:
        return True
    slot.repeats, slot.shape = (slot.repeats + 1) * (x.shape == slot.shape), x.shape
    if is_inference:
        return slot.repeats >= _PREFILL_REPEATS and x.numel() <= _LARGEST_PREFILL
    # If `x` needs no gradient, a cached key might decide whether a later step does.
    return slot.repeats >= _TRAINING_REPEATS and x.requires_grad
