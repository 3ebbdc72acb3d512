"""Pooling over windows that don't overlap. Before it, a tile is [taps, rows, columns]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def corners(window: tl.tensor, height: tl.tensor, length: tl.tensor, SHAPE: tl.tuple) -> tl.tensor:
    """Where each window starts, in a dense [depth, height, length]."""
    window = window.to(tl.int32)  # 64-bit divisions are slow
    down, across = height // SHAPE[1], length // SHAPE[2]
    x, window = window % across * SHAPE[2], window // across
    y, z = window % down * SHAPE[1], window // down * SHAPE[0]
    return ((z * height + y) * length + x).to(tl.int64)


@triton.jit
def load(corner_ptr: tl.tensor, mask: tl.tensor, strides: tl.tuple, SHAPE: tl.tuple) -> tl.tensor:
    """One load for each tap. With one for all, Triton would deal a window out among threads."""
    taps = _load(corner_ptr, mask, strides, SHAPE, 0, 1)
    return tl.permute(
        tl.reshape(taps, (mask.shape[0], mask.shape[1], taps.numel // mask.numel)), (2, 0, 1)
    )


@triton.jit
def _load(
    corner_ptr: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    SHAPE: tl.tuple,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Every `STEP`th tap, as [rows, columns, 2, 2, ...]."""
    if SHAPE[0] * SHAPE[1] * SHAPE[2] > STEP:
        even = _load(corner_ptr, mask, strides, SHAPE, FIRST, 2 * STEP)
        taps = tl.join(even, _load(corner_ptr, mask, strides, SHAPE, FIRST + STEP, 2 * STEP))
    elif SHAPE[0] * SHAPE[1] * SHAPE[2] > FIRST:
        taps = tl.load(corner_ptr + _distance(strides, SHAPE, FIRST), mask, other=0)
    else:
        taps = tl.zeros(mask.shape, corner_ptr.dtype.element_ty)
    return taps


@triton.jit
def store(
    corner_ptr: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    SHAPE: tl.tuple,
    in_window: tl.tensor,
) -> None:
    taps = tl.permute(tl.where(in_window & mask, values, 0.0), (1, 2, 0))
    _store(corner_ptr, taps, mask, strides, SHAPE, 0, 1)


@triton.jit
def _store(
    corner_ptr: tl.tensor,
    taps: tl.tensor,
    mask: tl.tensor,
    strides: tl.tuple,
    SHAPE: tl.tuple,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    if SHAPE[0] * SHAPE[1] * SHAPE[2] > STEP:
        even, odd = tl.split(
            tl.reshape(taps, (mask.shape[0], mask.shape[1], taps.shape[2] // 2, 2))
        )
        _store(corner_ptr, even, mask, strides, SHAPE, FIRST, 2 * STEP)
        _store(corner_ptr, odd, mask, strides, SHAPE, FIRST + STEP, 2 * STEP)
    elif SHAPE[0] * SHAPE[1] * SHAPE[2] > FIRST:
        tl.store(corner_ptr + _distance(strides, SHAPE, FIRST), tl.reshape(taps, mask.shape), mask)


@triton.jit
def _distance(strides: tl.tuple, SHAPE: tl.tuple, TAP: tl.constexpr) -> tl.tensor:
    z = TAP // (SHAPE[1] * SHAPE[2]) * strides[0]
    return z + TAP // SHAPE[2] % SHAPE[1] * strides[1] + TAP % SHAPE[2] * strides[2]


@triton.jit
def total(x: tl.tensor, in_window: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(in_window, x, 0.0), axis=0)


@triton.jit
def largest(x: tl.tensor, in_window: tl.tensor) -> tl.tensor:
    """NaN if the window holds one, as in PyTorch."""
    x = tl.where(in_window, x, float("-inf"))
    return tl.max(x, axis=0) + tl.sum(tl.where(x == x, 0.0, x), axis=0)


@triton.jit
def first(chosen: tl.tensor, tap: tl.tensor) -> tl.tensor:
    return tap == tl.min(tl.where(chosen, tap, tap.numel), axis=0)


def gradient_like(x: Tensor, sizes: Sequence[int], window: Sequence[int]) -> Tensor:
    """Positions past the last whole window get zero, which no program writes."""
    has_rest = any(size % taps for size, taps in zip(sizes, window))
    return torch.zeros_like(x) if has_rest else torch.empty_like(x)
