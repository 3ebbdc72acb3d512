"""`activation(gate) * up` in Triton, computed in float32. Inputs are contiguous."""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv
from . import tuning


@triton.jit
def logistic(u: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sigmoid and its derivative. It avoids overflow, and the rounding in `1 - sigmoid`."""
    # `exp2` and `rsqrt` are one instruction each. `exp` and a division add range checks.
    small = tl.exp2(-1.4426950408889634 * tl.abs(u))
    large = tl.rsqrt((1 + small) * (1 + small))
    return tl.where(u >= 0, large, small * large), small * large * large


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation, written as `x * share(x)`, and its derivative, which is free if unused."""
    if ACTIVATION == "silu":
        share, growth = logistic(x)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        growth = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        share, growth = logistic(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        growth *= 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif ACTIVATION == "quick_gelu":
        share, growth = logistic(1.702 * x)
        growth *= 1.702
    elif ACTIVATION == "relu":
        share = (x > 0).to(tl.float32)
        growth = tl.zeros_like(x)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        growth = (x > 0).to(tl.float32)
        share = x * growth
    return x * share, share + x * growth


@triton.jit
def locate(
    rows: int,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets into the input and into the output, and their mask."""
    across = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = (tl.program_id(0) % across) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    return row * (WIDTH * (1 + GATED)) + col, row * WIDTH + col, (row < rows) & (col < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def activation_forward(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    source, target, mask = locate(rows, WIDTH, GATED, BLOCK_ROWS, BLOCK_COLS)
    gate = tl.load(x_ptr + source, mask=mask, other=0.0).to(tl.float32)
    y, _ = value_and_slope(gate, ACTIVATION)
    if up_ptr is not None:
        y *= tl.load(up_ptr + source + GATED * WIDTH, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + target, y, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def activation_backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dup_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    source, target, mask = locate(rows, WIDTH, GATED, BLOCK_ROWS, BLOCK_COLS)
    dy = tl.load(dy_ptr + target, mask=mask, other=0.0).to(tl.float32)
    gate = tl.load(x_ptr + source, mask=mask, other=0.0).to(tl.float32)
    value, slope = value_and_slope(gate, ACTIVATION)
    if up_ptr is not None:
        up = tl.load(up_ptr + source + GATED * WIDTH, mask=mask, other=0.0).to(tl.float32)
        tl.store(dup_ptr + source + GATED * WIDTH, dy * value, mask=mask)
        value, slope = value * up, slope * up
    tl.store(dx_ptr + source, dy * slope, mask=mask)
    if y_ptr is not None:
        tl.debug_barrier()  # every thread has read dy, which y may overwrite
        tl.store(y_ptr + target, value, mask=mask)


def forward(x: Tensor, up: Optional[Tensor], activation: str, gated: bool) -> Tensor:
    y = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + gated)))
    _run(activation_forward, y, activation, gated, (x, x if gated else up, y))
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    up: Optional[Tensor],
    activation: str,
    gated: bool,
    y: Optional[Tensor] = None,
) -> list[Tensor]:
    """The gradients of `x`, and of `up` if it is a tensor of its own.

    `y`, which may be `dy`, gets the forward's result again, so that nobody has to keep that.
    """
    dx = torch.empty_like(x)
    dup = None if up is None else torch.empty_like(up)
    tensors = (dy, x, x, dx, dx, y) if gated else (dy, x, up, dx, dup, y)
    _run(activation_backward, dy, activation, gated, tensors)
    return [dx] if dup is None else [dx, dup]


def _run(kernel: Any, y: Tensor, activation: str, gated: bool, tensors: tuple) -> None:
    width = y.shape[-1]
    rows = y.numel() // width
    launch = _launch(kernel, rows, width, activation, gated)
    down = cdiv(rows, launch.settings["BLOCK_ROWS"])
    launch(down * cdiv(width, launch.settings["BLOCK_COLS"]), tensors, rows)


@functools.lru_cache(maxsize=4096)
def _launch(kernel: Any, rows: int, width: int, activation: str, gated: bool) -> Launch:
    variant = {"WIDTH": width, "ACTIVATION": activation, "GATED": int(gated)}
    tile = tuning.activation_settings(rows, width, kernel is activation_backward)
    return cached_launch(kernel, **variant, **tile)
