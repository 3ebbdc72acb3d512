"""Counting what a stock module would launch on a GPU, without one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..internals import count_operations
from .facts import Facts
from .probing import seeded


def launches(function: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    with seeded():
        return count_operations(lambda: function(*args, **kwargs))


def in_bfloat16(value: Any) -> Any:
    """A module or its arguments as people run them: a cast from float32 would cost nothing."""
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).bfloat16()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.bfloat16()
    if isinstance(value, dict):
        return {key: in_bfloat16(item) for key, item in value.items()}
    return tuple(map(in_bfloat16, value)) if isinstance(value, tuple) else value


def stock_launches(facts: Facts, paths: list[str]) -> int:
    """Of these modules of the true model together, going by their classes in the twin."""
    classes = [type(facts.modules[path]) for path in paths]
    total = 0
    for cls in set(classes):
        for call in facts.calls_of(cls)[:1]:
            module, args, kwargs = in_bfloat16((call.module, call.args, dict(call.kwargs)))
            total += classes.count(cls) * launches(module, *args, **kwargs)
    return total
