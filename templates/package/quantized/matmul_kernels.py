"""Matmuls that read packed weights, and the unpacking of a whole one, for any format.

They take what those in `mlp/matmul_kernels.py` do, with a tuple for each layer's weight: see
`tile_kernel.py`. Where it can, a scale multiplies a span's sum and not each of its values.
"""

import triton
import triton.language as tl

from .._support.launch import take_turn
from ..mlp.low_rank import load_for_row
from ..mlp.matmul_kernels import choose, finish, finish_rows, locate_outputs
from .tile_kernel import load_inputs, load_spans


@triton.jit
def packed_row(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    low_ptr: tl.tensor,
    factors: tl.tuple,
    eps: float,
    N: tl.constexpr,
    LAYERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OFFSET: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPANS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One row, as `project_row`. Each thread takes one span of each output."""
    ROW: tl.constexpr = PACKED.K // PACKED.SPAN
    TO_UP: tl.constexpr = N * (len(weights) == 1)
    tile = tl.program_id(0)
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    n = corner + tl.arange(0, BLOCK_N)
    weight, up_weight = choose(tile, weights, LAYERS), weights[len(weights) - 1]
    take_turn(OVERLAP)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + start + n, mask=n < outputs, other=0.0)
    if low_ptr is not None:
        low, b = load_for_row(low_ptr, factors, start + corner, BLOCK_N, PANELS)
        if GATED:
            up_low, up_b = load_for_row(low_ptr, factors, N + corner, BLOCK_N, PANELS)
    y = tl.zeros((BLOCK_N, SPANS), tl.float32)
    up, squares = tl.zeros_like(y), tl.zeros((1, SPANS), tl.float32)
    for first in range(0, ROW, SPANS):
        values, scales = load_spans(
            weight, corner, outputs, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
        )
        if GATED:
            up_values, up_scales = load_spans(
                up_weight, TO_UP + corner, TO_UP + N, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
            )
        x = load_inputs(x_ptr, first, SPANS, PACKED)
        if scale_ptr is not None:
            squares += tl.sum(x * x, 2)
            scale = load_inputs(scale_ptr, first, SPANS, PACKED)
            x *= scale if OFFSET == 0 else OFFSET + scale
        y += tl.sum(values * x, 2) * scales
        if GATED:
            up += tl.sum(up_values * x, 2) * up_scales

    y, up = tl.sum(y, 1), tl.sum(up, 1)
    if low_ptr is not None:
        y += tl.sum(low.to(tl.float32) * b, 1)
        if GATED:
            up += tl.sum(up_low.to(tl.float32) * up_b, 1)
    if scale_ptr is not None:
        rstd = tl.rsqrt(tl.sum(squares) / PACKED.K + eps)
        y, up = y * rstd, up * rstd
    bias_ptr = None if biases is None else choose(tile, biases, LAYERS)
    up_bias_ptr = None if biases is None or len(weights) == 1 else biases[1]
    y = finish(y, up, bias_ptr, up_bias_ptr, n, outputs, ACTIVATION, GATED)
    if residual_ptr is not None:
        y = y * GAIN + residual.to(tl.float32)
    tl.store(y_ptr + start + n, y, mask=n < outputs)


@triton.jit
def add_products(y: tl.tensor, values: tl.tensor, scales: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The weights are the left operand, which tensor cores take from registers."""
    if len(y.shape) == 2:
        weights = (values * scales[:, :, None]).to(x.dtype)
        return tl.dot(weights.reshape(y.shape[0], x.shape[0]), x, y)
    else:
        return y + tl.dot(values.permute(1, 0, 2).to(x.dtype), x) * scales.T[:, :, None]


@triton.jit(do_not_specialize=["rows"])
def packed_rows(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    low_ptr: tl.tensor,
    factors: tl.tuple,
    rows: int,
    N: tl.constexpr,
    LAYERS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPANS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A batch of new tokens, or a short prompt. The sums are (outputs, rows).

    If `SPLIT`, the warps share out the spans, and each span has sums of its own until the end.
    """
    ROW: tl.constexpr = PACKED.K // PACKED.SPAN
    TO_UP: tl.constexpr = N * (len(weights) == 1)
    down = tl.cdiv(rows, BLOCK_M)  # neighbours share their weights, and so find them in L2
    tile, m = tl.program_id(0) // down, tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    weight, up_weight = choose(tile, weights, LAYERS), weights[len(weights) - 1]
    take_turn(OVERLAP)
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    k = tl.arange(0, SPANS * PACKED.SPAN)[:, None]
    if SPLIT:
        y = tl.zeros((SPANS, BLOCK_N, BLOCK_M), tl.float32)
        k = tl.arange(0, SPANS)[:, None, None] * PACKED.SPAN + tl.arange(0, PACKED.SPAN)[:, None]
    up = tl.zeros_like(y)
    for first in tl.range(0, ROW, SPANS, num_stages=STAGES):
        inside = (first * PACKED.SPAN + k < PACKED.K) | (ROW % SPANS == 0)
        x = tl.load(x_ptr + first * PACKED.SPAN + k + m * PACKED.K, inside & (m < rows), other=0.0)
        values, scales = load_spans(
            weight, corner, outputs, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
        )
        y = add_products(y, values, scales, x)
        if GATED:
            values, scales = load_spans(
                up_weight, TO_UP + corner, TO_UP + N, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
            )
            up = add_products(up, values, scales, x)
    if SPLIT:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    bias_ptr = None if biases is None else choose(tile, biases, LAYERS)
    up_bias_ptr = None if biases is None or len(weights) == 1 else biases[1]
    finish_rows(
        (y.T, up.T),
        (m[:, None], rows, corner + tl.arange(0, BLOCK_N)[None, :], outputs, start),
        x_ptr.dtype.element_ty, low_ptr, factors, bias_ptr, up_bias_ptr, residual_ptr, y_ptr,
        N, ACTIVATION, GATED, GAIN, PANELS,
    )  # fmt: skip


@triton.jit
def unpack_weights(
    y_ptr: tl.tensor,
    weights: tl.tuple,
    LAYERS: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """One above the other in `y`, (outputs, K)."""
    WIDTH: tl.constexpr = SPANS * PACKED.SPAN
    ACROSS: tl.constexpr = (PACKED.K + WIDTH - 1) // WIDTH
    tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * SPANS
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    weight = choose(tile, weights, LAYERS)
    values, scales = load_spans(
        weight, corner, outputs, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
    )
    y = (values * scales[:, :, None]).to(y_ptr.dtype.element_ty).reshape(BLOCK_N, WIDTH)
    n = corner + tl.arange(0, BLOCK_N)[:, None]
    k = first * PACKED.SPAN + tl.arange(0, WIDTH)[None, :]
    tl.store(y_ptr + (start + n) * PACKED.K + k, y, mask=(n < outputs) & (k < PACKED.K))
