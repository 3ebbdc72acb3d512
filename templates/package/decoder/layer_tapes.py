"""A whole layer's forward, replayed for as long as its modules stay as they were.

The host limits `generate` and a small model's training, and much of its time would go to the
Python code between the launches. The cache's update, attention and autograd nodes are still called.
"""

import functools
import sys
import weakref
from itertools import chain
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .._support.replay import Tapes
from .._support.runtime import autocast_dtype, is_transforming, recording, use_kernel
from .._support.stock import Stock, is_intercepted, is_stock, stock_class
from .._support.stock_code import code_of_all
from .children import how_to_compute

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATELESS = (nn.Linear, nn.Dropout, nn.Identity)
_CACHES = "transformers.cache_utils"
# Recording doesn't pay if lengths vary. With checkpointing, each step's length is seen twice.
_FEWEST_REPEATS = 2


def replayed_layer(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a Layout's forward, which may depend on its arguments and its modules alone."""

    @functools.wraps(forward)
    def call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            x, *others = *args, *kwargs.values()
            memo = _memo_of(layer, x) if type(x) is Tensor and x.ndim == 3 else None
            if memo is not None and (found := _split_arguments(others)) is not None:
                kinds, angles, unseen = found
                tensors = [x, *angles, *map(dict.get, memo.weight_tables, memo.weight_names)]
                run = functools.partial(_watching_caches, forward, layer, args, kwargs)
                return memo.tapes.run(run, (autocast_dtype(x), *kinds, *kwargs), tensors, unseen)
        return forward(layer, *args, **kwargs)

    vars(call)["steps_before_replay"] = _FEWEST_REPEATS + 2  # for `kernelgen check`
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


def _memo_of(layer: nn.Module, x: Tensor) -> Optional["_Memo"]:
    """None at the first call after a change: a layer that keeps changing isn't recorded."""
    slot = vars(layer).get("_tapes")
    if slot is None:
        slot = vars(layer)["_tapes"] = _Slot()
    if torch.is_grad_enabled():
        slot.repeats, slot.shape = (slot.repeats + 1) * (x.shape == slot.shape), x.shape
        # If `x` needs no gradient, a cached key might decide whether a later step does.
        is_worthwhile = slot.repeats >= _FEWEST_REPEATS and x.requires_grad
    else:
        is_worthwhile = x.shape[1] == 1  # a tape holds all of a prefill's temporaries at once
    if not is_worthwhile or is_transforming() or is_intercepted():
        return None
    memo = slot.memo
    if memo is not None and memo.holds(layer):
        return memo
    can_replay = use_kernel(x) and is_stock(layer, layer.stock, is_running=True)
    slot.memo = _Memo(layer, slot) if can_replay and _calls_no_child(layer) else None
    return None


def _calls_no_child(module: nn.Module, skips: Any = ()) -> bool:
    """Whether the kernels stand in for every module inside. A tape would freeze any other."""
    for name, child in module._modules.items():
        if child is None:
            continue
        is_described = how_to_compute(child) is not None
        is_plain = type(child) in _STATELESS and is_stock(child, Stock(type(child)))
        if child._forward_hooks or not (is_described or is_plain or name in skips):
            return False
        if not _calls_no_child(child, child._description.stock.skips if is_described else ()):
            return False
    return all(type(buffer) in (Tensor, type(None)) for buffer in module._buffers.values())


class _Slot:
    """Where a layer keeps its memo. A copy or a pickle of the layer gets None in its place."""

    memo: Optional["_Memo"] = None
    shape: Optional[torch.Size] = None  # of the last input in training
    repeats = 0

    def clear(self, _: Any) -> None:
        self.memo = None

    def __reduce__(self) -> tuple:
        return type(None), ()


class _Memo:
    """A layer's tapes, and all that `is_stock` and the layer's code read as they were recorded.

    It holds no child or weight, so one that is replaced is freed.
    """

    def __init__(self, layer: nn.Module, slot: _Slot) -> None:
        modules = [*layer.modules()]
        self.tapes = Tapes()
        self.alive = [weakref.ref(child, slot.clear) for child in modules[1:]]
        self.code = code_of_all({*map(type, modules), *map(stock_class, modules)})
        self.hooks = [vars(child)[name] for child in modules[1:] for name in _HOOKS]
        self.hooks += [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
        self.tables = [*map(vars, modules), *_settings_tables(modules)]
        self.copies = [dict(table) for table in self.tables]
        self.children = [module._modules.values() for module in modules if module._modules]
        owned = [table for module in modules for table in (module._parameters, module._buffers)]
        self.weight_tables = [table for table in owned for _ in table]
        self.weight_names = [name for table in owned for name in table]
        self.identities = self._identities(layer)

    def holds(self, layer: nn.Module) -> bool:
        try:
            is_unchanged = vars(layer) is self.tables[0] and self.tables == self.copies
        except (RuntimeError, ValueError):  # an attribute has become another tensor or array
            return False
        return (
            is_unchanged
            and not any(self.hooks)
            and self.code.is_current()
            and self._identities(layer) == self.identities
        )

    def _identities(self, layer: nn.Module) -> list[Any]:
        children = [*chain(*self.children)]
        weights = map(dict.get, self.weight_tables, self.weight_names)
        return [type(layer), *map(id, children), *map(type, children), *map(type, weights)]


def _settings_tables(modules: list[nn.Module]) -> list[dict]:
    """The modules' configs, the globals of the layer's file, and the attention functions."""
    configs = {id(m.config): vars(m.config) for m in modules if "config" in vars(m)}
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    held = [*vars(functions).values(), *vars(type(functions)).values()]
    home = vars(sys.modules[stock_class(modules[0]).__module__])
    return [*configs.values(), home, *(table for table in held if type(table) is dict)]
