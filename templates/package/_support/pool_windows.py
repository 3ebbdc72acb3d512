"""Pooling over windows that don't overlap. Before it, a tile is [taps, rows, columns]."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def positions(
    window: tl.tensor,
    tap: tl.tensor,
    height: tl.tensor,
    length: tl.tensor,
    DEEP: tl.constexpr,
    HIGH: tl.constexpr,
    LONG: tl.constexpr,
) -> tl.tensor:
    """Where each tap of each window is, in a dense [depth, height, length]."""
    window = window.to(tl.int32)  # 64-bit divisions are slow
    across, down = length // LONG, height // HIGH
    x, window = window % across * LONG + tap % LONG, window // across
    y, window = window % down * HIGH + tap // LONG % HIGH, window // down
    z = window * DEEP + tap // (LONG * HIGH)
    return ((z * height + y) * length + x).to(tl.int64)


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
