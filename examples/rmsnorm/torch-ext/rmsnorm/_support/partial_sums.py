"""A parameter's gradient in two steps: a partial sum from each program, then their total."""

import functools
from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, cdiv, take_turn


@triton.jit(do_not_specialize=["count"])
def sum_parts(
    parts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds in a fixed order. With atomic adds, the result would differ from run to run."""
    take_turn(OVERLAP)
    col = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for first in range(0, count, BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS)[:, None].to(tl.int64)
        mask = (row < count) & (col[None, :] < WIDTH)
        total += tl.load(parts_ptr + row * WIDTH + col[None, :], mask=mask, other=0.0)
    tl.store(total_ptr + col, tl.sum(total, axis=0), mask=col < WIDTH)


def new_parts(programs: int, parameter: Optional[Tensor]) -> Optional[Tensor]:
    """A buffer with one row for each program's partial sum of the parameter's gradient."""
    if parameter is None:
        return None
    return parameter.new_empty((programs, parameter.numel()), dtype=torch.float32)


def totals(parts: list[Optional[Tensor]], parameters: tuple[Optional[Tensor], ...]) -> list[Tensor]:
    """The gradient of each parameter that isn't None, from its partial sums."""
    grads = []
    for shares, parameter in zip(parts, parameters):
        if shares is not None:
            count, width = shares.shape
            launch = _sum_launch(width)
            grads.append(torch.empty_like(parameter))
            launch(cdiv(width, launch.settings["BLOCK_COLS"]), (shares, grads[-1]), count)
    return grads


@functools.cache
def _sum_launch(width: int) -> Launch:
    cols = 8 if width <= 2048 else 32
    return Launch(sum_parts, WIDTH=width, BLOCK_ROWS=4096 // cols, BLOCK_COLS=cols, num_warps=8)
