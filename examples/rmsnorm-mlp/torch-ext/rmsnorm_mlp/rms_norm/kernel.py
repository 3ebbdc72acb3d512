"""RMSNorm in Triton. A program holds whole rows, so each element is read once.

`x` is a contiguous (rows, WIDTH), and a parameter is (WIDTH,). The backward pass recomputes each
row's statistics. That costs little next to reading the row, and saves the forward pass an output.
"""

import functools
from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv, prefetch, take_turn
from .._support.partial_sums import new_parts, totals
from . import tuning
from .reference import result_dtype


@triton.jit
def normalize(x: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + eps)
    return x * rstd, rstd


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    CAST_FIRST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Without the prefetch, the load of the weight would queue behind the load of x.
    if weight_ptr is not None and tl.program_id(0) == 0:
        prefetch(weight_ptr + tl.arange(0, (BLOCK_COLS + 31) // 32) * 32 % WIDTH, OVERLAP)
    take_turn(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.arange(0, BLOCK_COLS)[None, :]
    mask = (row < rows) & (col < WIDTH)

    x = tl.load(x_ptr + row * WIDTH + col, mask=mask, other=0.0, eviction_policy="evict_last")
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + col, col < WIDTH, other=0.0, eviction_policy="evict_last")
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + row * WIDTH + col, mask=mask, other=0.0)
    y, _ = normalize(x.to(tl.float32), eps, WIDTH)
    if CAST_FIRST:
        y = y.to(x.dtype).to(tl.float32)
    if weight_ptr is not None:
        # Adding a zero offset would stop the compiler from multiplying two values per instruction.
        y *= OFFSET + weight.to(tl.float32) if OFFSET != 0 else weight.to(tl.float32)
    if residual_ptr is not None:
        y += residual.to(tl.float32)
    tl.store(y_ptr + row * WIDTH + col, y, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_parts_ptr: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A persistent kernel: each program loops over rows, and keeps a partial sum for each column.

    It doesn't use programmatic dependent launch: programs that start early are spread unevenly over
    the SMs, and a persistent program never moves.
    """
    program = tl.program_id(0)
    col = tl.arange(0, BLOCK_COLS)[None, :]
    if weight_ptr is not None:
        scale = OFFSET + tl.load(weight_ptr + col, mask=col < WIDTH, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)

    step = tl.num_programs(0) * BLOCK_ROWS
    for first in tl.range(program * BLOCK_ROWS, rows, step, num_stages=STAGES):
        row = (first + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        mask = (row < rows) & (col < WIDTH)
        x = tl.load(x_ptr + row * WIDTH + col, mask=mask, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row * WIDTH + col, mask=mask, other=0.0).to(tl.float32)
        # Rows past the end are all zeros, which an eps of zero would turn into NaN.
        unit, rstd = normalize(x, tl.where(row < rows, eps, 1.0), WIDTH)
        if weight_ptr is not None:
            dweight += dy * unit
            dy *= scale
        dx = dy - unit * (tl.sum(dy * unit, axis=1, keep_dims=True) / WIDTH)
        dx *= rstd
        if residual_ptr is not None:
            dx += tl.load(residual_ptr + row * WIDTH + col, mask=mask, other=0.0).to(tl.float32)
        tl.store(dx_ptr + row * WIDTH + col, dx, mask=mask)

    part = program * WIDTH + col
    if weight_ptr is not None:
        tl.store(dweight_parts_ptr + part, tl.sum(dweight, 0, keep_dims=True), mask=col < WIDTH)


def forward(
    x: Tensor,
    weight: Optional[Tensor],
    eps: float,
    offset: float,
    cast_first: bool,
    residual: Optional[Tensor] = None,
) -> Tensor:
    """A `residual` is added to the result."""
    width = x.shape[-1]
    rows = x.numel() // width
    y = torch.empty_like(x, dtype=result_dtype(x, weight, cast_first))
    launch = _forward_launch(width, offset, cast_first, rows)
    launch(cdiv(rows, launch.settings["BLOCK_ROWS"]), (x, weight, residual, y), rows, eps)
    return y


def backward(
    dy: Tensor,
    x: Tensor,
    weight: Optional[Tensor],
    eps: float,
    offset: float,
    residual: Optional[Tensor] = None,
) -> list[Tensor]:
    """The gradients of `x`, and of `weight` if there is one. A `residual` is added to the first."""
    width = x.shape[-1]
    rows = x.numel() // width
    launch, most_programs = _backward_launch(width, offset, rows, x.get_device())
    programs = min(cdiv(rows, launch.settings["BLOCK_ROWS"]), most_programs)
    dx = torch.empty_like(x)
    parts = new_parts(programs, weight)
    launch(programs, (dy, x, weight, residual, dx, parts), rows, eps)
    return [dx, *totals([parts], (weight,))]


@functools.lru_cache(maxsize=4096)
def _forward_launch(width: int, offset: float, cast_first: bool, rows: int = 1) -> Launch:
    variant = {"WIDTH": width, "OFFSET": offset, "CAST_FIRST": cast_first}
    return cached_launch(rms_norm_forward, **variant, **tuning.forward_settings(rows, width))


@functools.lru_cache(maxsize=4096)
def _backward_launch(width: int, offset: float, rows: int, device: int) -> tuple[Launch, int]:
    settings, most_programs = tuning.backward_settings(rows, width, device)
    variant = {"WIDTH": width, "OFFSET": offset}
    return cached_launch(rms_norm_backward, **variant, **settings), most_programs
