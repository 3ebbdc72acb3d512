"""The gated RMSNorm after a mixer's recurrence, forward and backward.

`y` and the result are contiguous, and seen as (rows, GROUPS, WIDTH). The weight is (GROUPS, WIDTH).
A token has several rows if its heads share the weight. The gate lies in the projection.
"""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import take_turn
from .._support.tiling import Tiling, parts_for, total_of
from ..mlp.activation_kernel import logistic, value_and_slope
from . import tuning
from .reference import Norm
from .span import Span, with_span
from .window_kernel import column


@triton.jit
def gate_and_slope(z: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if GATE == "sigmoid":
        gate, slope = logistic(z)
    else:
        gate, slope = value_and_slope(z, GATE)
    return gate, slope


@triton.jit
def gated_norm(
    y: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
) -> tl.tensor:
    """Along the last axis, in float32."""
    gate, _ = gate_and_slope(z, GATE)
    gated = y * gate
    measured = gated if GATE_FIRST else y
    return gated * tl.rsqrt(tl.sum(measured * measured, -1, keep_dims=True) / WIDTH + eps) * weight


@triton.jit
def load_rows(
    y_ptr: tl.tensor,
    z_ptr: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    col: tl.tensor,
    rows: int,
    SPAN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The values and the gate's input, and their offsets and mask in a contiguous tensor."""
    a_token: tl.constexpr = SPAN.width // (GROUPS * WIDTH)
    offsets, mask = (row.to(tl.int64) * GROUPS + group) * WIDTH + col, (row < rows) & (col < WIDTH)
    first = column((row % a_token * GROUPS + group) * WIDTH, SPAN)
    z = tl.load(z_ptr + (row // a_token).to(tl.int64) * SPAN.stride + first + col, mask, other=0.0)
    y = tl.load(y_ptr + offsets, mask=mask, other=0.0)
    return y.to(tl.float32), z.to(tl.float32), offsets, mask


@triton.jit(do_not_specialize=["rows"])
def gated_norm_forward(
    y_ptr: tl.tensor,
    z_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    result_ptr: tl.tensor,
    rows: int,
    eps: float,
    SPAN: tl.constexpr,
    GROUPS: tl.constexpr,
    GATE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    row = tl.program_id(0) // GROUPS * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    group, col = tl.program_id(0) % GROUPS, tl.arange(0, BLOCK_COLS)[None, :]
    y, z, offsets, mask = load_rows(y_ptr, z_ptr, row, group, col, rows, SPAN, GROUPS, WIDTH)
    weight = tl.load(weight_ptr + group * WIDTH + col, mask=col < WIDTH, other=0.0).to(tl.float32)
    tl.store(result_ptr + offsets, gated_norm(y, z, weight, eps, WIDTH, GATE, GATE_FIRST), mask)


@triton.jit(do_not_specialize=["rows"])
def gated_norm_backward(
    grad_ptr: tl.tensor,
    y_ptr: tl.tensor,
    z_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: int,
    eps: float,
    SPAN: tl.constexpr,
    GROUPS: tl.constexpr,
    GATE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    split, splits = tl.program_id(0) // GROUPS, tl.num_programs(0) // GROUPS
    group, col = tl.program_id(0) % GROUPS, tl.arange(0, BLOCK_COLS)[None, :]
    weight = tl.load(weight_ptr + group * WIDTH + col, mask=col < WIDTH, other=0.0).to(tl.float32)
    dweight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for first in tl.range(split * BLOCK_ROWS, rows, splits * BLOCK_ROWS, num_stages=STAGES):
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        y, z, offsets, mask = load_rows(y_ptr, z_ptr, row, group, col, rows, SPAN, GROUPS, WIDTH)
        grad = tl.load(grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
        gate, slope = gate_and_slope(z, GATE)
        x = y * gate if GATE_FIRST else y
        rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        normed = tl.where(mask, x * rstd, 0.0)
        after_norm = grad if GATE_FIRST else grad * gate
        dweight += after_norm * normed
        dnormed = after_norm * weight
        dx = rstd * (dnormed - normed * (tl.sum(dnormed * normed, 1, keep_dims=True) / WIDTH))
        tl.store(dy_ptr + offsets, dx * gate if GATE_FIRST else dx, mask=mask)
        dgate = dx * y if GATE_FIRST else grad * normed * weight
        tl.store(dz_ptr + offsets, dgate * slope, mask=mask)
    if parts_ptr is not None:
        total = tl.sum(dweight, 0, keep_dims=True)
        tl.store(parts_ptr + (split * GROUPS + group) * WIDTH + col, total, mask=col < WIDTH)


def forward(y: Tensor, gate: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    (gate, span), result = with_span(gate), gate.new_empty(y.shape)
    rows, groups = y.numel() // weight.numel(), weight.numel() // norm.size
    grid = _tiling(gated_norm_forward, span, groups, *norm[2:]).grid(rows, norm.size, groups)
    grid.launch(grid.programs, (y, gate, weight, result), rows, norm.eps)
    return result


def backward(
    grad: Tensor, y: Tensor, gate: Tensor, weight: Tensor, norm: Norm, learns: bool
) -> tuple[Tensor, Tensor, Optional[Tensor]]:
    (gate, span), dy, dgate = with_span(gate), torch.empty_like(y), gate.new_empty(gate.shape)
    rows, groups = y.numel() // weight.numel(), weight.numel() // norm.size
    tiling = _tiling(gated_norm_backward, span, groups, *norm[2:])
    grid, learnt = tiling.grid(rows, norm.size, groups, y.get_device()), weight if learns else None
    shares = parts_for(learnt, grid.splits)
    grid.launch(grid.programs, (grad, y, gate, weight, dy, dgate, shares), rows, norm.eps)
    return dy, dgate, total_of(shares, learnt)


@functools.cache
def _tiling(kernel: Any, span: Span, groups: int, gate: str, gate_first: bool) -> Tiling:
    tile = tuning.NORM_FORWARD if kernel is gated_norm_forward else tuning.NORM_BACKWARD
    variant: Any = {"SPAN": span, "GROUPS": groups, "GATE": gate, "GATE_FIRST": gate_first}
    return Tiling(kernel, tile, whole_rows=True, loads=3, **variant)
