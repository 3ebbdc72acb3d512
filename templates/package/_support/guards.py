"""What a derived op and its layer test on each call, to stay equal to the code they came from."""

import functools
from typing import Any, Optional

import torch
from torch import Tensor, nn

from .runtime import has_hooks, is_wrapped


def runs_as(child: Optional[nn.Module], kind: str) -> bool:
    """Whether calling `child` would run just the forward of the class `kind`.

    Only then may a kernel do its maths in its place. Another kernel's Layout computes the same.
    """
    name = type(child).__name__
    return (
        child is not None
        and (name == kind or name.endswith("Layout"))
        and not has_hooks(child)
        and not is_wrapped(child)
    )


def function_name(function: Any) -> str:
    """With the arguments that it is bound to, if it is a partial."""
    if not isinstance(function, functools.partial):
        return getattr(function, "__name__", "")
    bound = [f"{value}" for value in function.args]
    bound += [f"{name}={value}" for name, value in function.keywords.items()]
    return f"{function_name(function.func)}({', '.join(bound)})"


def promoted(*tensors: Optional[Tensor]) -> torch.dtype:
    """The dtype that arithmetic on these tensors gives: float32, unless they all agree."""
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    return dtypes[0] if dtypes.count(dtypes[0]) == len(dtypes) else torch.float32


def row_stride(x: Optional[Tensor]) -> int:
    """The elements from one row's start to the next. Zero unless rows are dense and evenly spaced.

    So they are in a slice along the last dimension, such as half of a merged projection's output.
    """
    if x is None:
        return 0
    if x.is_contiguous():
        return x.shape[-1]
    steps = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()) if size > 1]
    even = all(outer == size * stride for (_, outer), (size, stride) in zip(steps, steps[1:]))
    is_slice = steps and even and x.stride(-1) == 1 and steps[-1][1] > x.shape[-1]
    return steps[-1][1] if is_slice else 0


def dense_rows(x: Any) -> Any:
    """`x`, or a copy if it has no row stride."""
    return x if x is None or row_stride(x) else x.contiguous()


def widened_by_autocast(x: Any) -> Any:
    """Under autocast the stock code gives float32, and a float32 input makes the kernel do so."""
    return x.float() if torch.is_autocast_enabled("cuda") and x is not None and x.is_cuda else x
