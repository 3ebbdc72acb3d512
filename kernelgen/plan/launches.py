"""Counts the GPU kernel launches of a stock module, by counting its operators on the CPU."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.torch import count_operations
from .facts import Facts
from .probing import seeded


def launches(function: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    with seeded():
        return count_operations(lambda: function(*args, **kwargs))


def in_bfloat16(value: Any) -> Any:
    """Convert a module or its arguments. In float32, casts do nothing and wouldn't be counted."""
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).bfloat16()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.bfloat16()
    if isinstance(value, dict):
        return {key: in_bfloat16(item) for key, item in value.items()}
    return tuple(map(in_bfloat16, value)) if isinstance(value, tuple) else value


def stock_launches(facts: Facts, paths: list[str]) -> int:
    """The total launches of the modules at `paths`, measured once for each class on the twin."""
    classes = [type(facts.modules[path]) for path in paths]
    total = 0
    for cls in set(classes):
        for call in facts.calls_of(cls)[:1]:
            module, args, kwargs = in_bfloat16((call.module, call.args, dict(call.kwargs)))
            total += classes.count(cls) * launches(module, *args, **kwargs)
    return total
