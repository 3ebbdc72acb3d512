"""Proving that a module's own code compiles, before a layer that keeps that code says so."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..compat.torch import mark_dynamic
from ..compat.transformers import use_traceable_experts
from ..model import Call
from ..model.nested import map_tensors, tensors_in
from ..model.quiet import quietly
from .probing import seeded


def compiles_whole(call: Call) -> bool:
    """Whether `torch.compile` captures this call in one graph, for any number of tokens."""
    module = copy.deepcopy(call.module)
    use_traceable_experts(module)
    # The cache in a recorded call is full already, and Transformers proves its own caches.
    args, kwargs = (
        [_no_cache(a) for a in call.args],
        {k: _no_cache(v) for k, v in call.kwargs.items()},
    )
    args, kwargs = _of_any_length(args, kwargs)
    try:
        with quietly(), seeded():
            torch.compile(lambda: module(*args, **kwargs), fullgraph=True, backend="eager")()
    except Exception:  # Dynamo has many kinds of error for code that it can't capture
        return False
    finally:
        torch.compiler.reset()
    return True


def compile_flag(calls: Sequence[Call]) -> Callable[[], bool]:
    """`can_torch_compile` for a layer that keeps the code of these calls, tried once for each kind.

    Tracing takes seconds, so it waits until the layer is written.
    """
    kinds = {tuple(map(type, call.module.modules())): call for call in calls}
    return functools.cache(lambda: all(map(compiles_whole, kinds.values())))


def _of_any_length(args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A second length makes a graph dynamic, and some stock code compiles only until then."""
    lengths = [tensor.shape[1] for tensor in tensors_in((args, kwargs)) if tensor.ndim == 3][:1]

    def marked(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape) if size in lengths])
        return tensor

    return map_tensors(marked, (args, kwargs))


def _no_cache(value: object) -> object:
    return None if hasattr(value, "get_seq_length") else value
