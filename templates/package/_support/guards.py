"""The dtypes and the strides of a derived op's tensors."""

from typing import Any, Optional

import torch
from torch import Tensor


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
