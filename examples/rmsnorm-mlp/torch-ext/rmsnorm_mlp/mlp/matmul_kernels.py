"""The Triton code behind `projection_kernel.py`: a matmul for one row, a few, or many.

The kernels read up to four layers in place: a gate and an up projection, or such as q, k and v,
whose outputs then lie side by side. A lone gated layer holds the gate's rows and then the up rows.

`x` is (rows, K), and each layer's weight is (its size, K). `y` and the residual are (rows, N).
If `GATED`, gate and up have N outputs each, and count as one layer in `LAYERS`.

The layers that have a LoRA each have a `b_ptr`, and a place in `PANELS`: see `low_rank.py`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .._support.launch import take_turn
from .activation_kernel import value_and_slope
from .low_rank import add_low_rank, load_for_row


@dataclass(frozen=True)
class SideBySide:
    """Where each layer lies, in y and among the tiles. Kernels take this as one constant."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    first_tiles: tuple[int, ...]
    tiles: int


@triton.jit
def biased(
    y: tl.tensor,
    up: tl.tensor,
    bias_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    n: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, mask=n < outputs, other=0.0).to(tl.float32)
        if GATED:
            if up_bias_ptr is None:
                up += tl.load(bias_ptr + outputs + n, mask=n < outputs, other=0.0).to(tl.float32)
            else:
                up += tl.load(up_bias_ptr + n, mask=n < outputs, other=0.0).to(tl.float32)
    return y, up


@triton.jit
def finish(
    y: tl.tensor,
    up: tl.tensor,
    bias_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    n: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    y, up = biased(y, up, bias_ptr, up_bias_ptr, n, outputs, GATED)
    if ACTIVATION is not None:
        y, _ = value_and_slope(y, ACTIVATION)
    if GATED:
        y *= up
    return y


@triton.jit
def finish_rows(
    sums: tl.tuple,
    places: tl.tuple,
    DTYPE: tl.constexpr,
    low_ptr: tl.tensor,
    factors: tl.tuple,
    bias_ptr: tl.tensor,
    up_bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
) -> None:
    """All that follows the matmul, for rows `m`, (M, 1), and one layer's outputs `n`, (1, N)."""
    y, up = sums
    m, rows, n, outputs, start = places
    if low_ptr is not None:
        y = add_low_rank(y, low_ptr, factors, m, start + n, rows, DTYPE, PANELS)
        if GATED:
            up = add_low_rank(up, low_ptr, factors, m, N + n, rows, DTYPE, PANELS)
    y = finish(y, up, bias_ptr, up_bias_ptr, n, outputs, ACTIVATION, GATED)
    target, stored = m * N + start + n, (m < rows) & (n < outputs)
    if residual_ptr is not None:
        y = y * GAIN + tl.load(residual_ptr + target, mask=stored, other=0.0).to(tl.float32)
    tl.store(y_ptr + target, y, mask=stored)


@triton.jit
def choose(tile: tl.tensor, pointers: tl.tuple, LAYERS: tl.constexpr) -> tl.tensor:
    """Of one pointer for each layer, the one for the layer that `tile` is in."""
    chosen = pointers[0]
    for i in tl.static_range(1, len(LAYERS.sizes)):
        if tile >= LAYERS.first_tiles[i]:
            chosen = pointers[i]
    return chosen


@triton.jit
def locate_outputs(
    tile: tl.tensor, LAYERS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This tile's first output of its layer, how many that layer has, and their start in y."""
    first_tile, outputs, start = 0, LAYERS.sizes[0], 0
    for i in tl.static_range(1, len(LAYERS.sizes)):
        if tile >= LAYERS.first_tiles[i]:
            first_tile, outputs, start = LAYERS.first_tiles[i], LAYERS.sizes[i], LAYERS.starts[i]
    return (tile - first_tile) * BLOCK_N, outputs, start


@triton.jit
def project_row(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    weight3_ptr: tl.tensor,
    bias3_ptr: tl.tensor,
    weight4_ptr: tl.tensor,
    bias4_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    b3_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    LAYERS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OFFSET: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One row. With `scale_ptr`, this includes RMSNorm of `x`: it rescales the finished sums."""
    tile = tl.program_id(0)
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    n = corner + tl.arange(0, BLOCK_N)
    weight_ptr = choose(tile, (weight_ptr, weight2_ptr, weight3_ptr, weight4_ptr), LAYERS)
    if bias_ptr is not None:
        bias_ptr = choose(tile, (bias_ptr, bias2_ptr, bias3_ptr, bias4_ptr), LAYERS)
    if GATED:
        up_ptr = weight_ptr + N * K if weight2_ptr is None else weight2_ptr
    take_turn(OVERLAP)
    if residual_ptr is not None:  # loaded first, so that its latency is hidden
        residual = tl.load(residual_ptr + start + n, mask=n < outputs, other=0.0)
    if low_ptr is not None:
        factors = b_ptr, b2_ptr, b3_ptr
        low, b = load_for_row(low_ptr, factors, start + corner, BLOCK_N, PANELS)
        if GATED:
            up_low, up_b = load_for_row(low_ptr, factors, N + corner, BLOCK_N, PANELS)
    weight_rows = n[:, None].to(tl.int64) * K
    y = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        mask = (n[:, None] < outputs) & (k < K)
        weight = tl.load(weight_ptr + weight_rows + k, mask=mask, other=0.0)
        if GATED:
            up_weight = tl.load(up_ptr + weight_rows + k, mask=mask, other=0.0)
        x = tl.load(x_ptr + k, mask=k < K, other=0.0).to(tl.float32)
        if scale_ptr is not None:
            squares += x * x
            x *= OFFSET + tl.load(scale_ptr + k, mask=k < K, other=0.0).to(tl.float32)
        y += x * weight.to(tl.float32)
        if GATED:
            up += x * up_weight.to(tl.float32)

    rstd = 1.0
    if scale_ptr is not None:
        rstd = tl.rsqrt(tl.sum(squares) / K + eps)
    y, up = tl.sum(y, 1), tl.sum(up, 1)
    if low_ptr is not None:
        y += tl.sum(low.to(tl.float32) * b, 1)
        if GATED:
            up += tl.sum(up_low.to(tl.float32) * up_b, 1)
    y, up = y * rstd, up * rstd
    y = finish(y, up, bias_ptr, bias2_ptr, n, outputs, ACTIVATION, GATED)
    if residual_ptr is not None:
        y = y * GAIN + residual.to(tl.float32)
    tl.store(y_ptr + start + n, y, mask=n < outputs)


@triton.jit(do_not_specialize=["rows"])
def project_few(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    weight3_ptr: tl.tensor,
    bias3_ptr: tl.tensor,
    weight4_ptr: tl.tensor,
    bias4_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    b3_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    LAYERS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Up to 16 rows. With too few outputs to fill the SMs, K is split over `SPLIT` warps."""
    take_turn(OVERLAP)
    tile = tl.program_id(0)
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    n = corner + tl.arange(0, BLOCK_N)
    weight_ptr = choose(tile, (weight_ptr, weight2_ptr, weight3_ptr, weight4_ptr), LAYERS)
    if bias_ptr is not None:
        bias_ptr = choose(tile, (bias_ptr, bias2_ptr, bias3_ptr, bias4_ptr), LAYERS)
    if GATED:
        up_ptr = weight_ptr + N * K if weight2_ptr is None else weight2_ptr
    m, n = tl.arange(0, 16)[:, None], n[None, :]
    across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    y = tl.zeros((16, BLOCK_N), tl.float32)
    if SPLIT > 1:
        part = tl.arange(0, SPLIT)[:, None, None] * BLOCK_K
        across, down = part + across, part + down
        y = tl.zeros((SPLIT, 16, BLOCK_N), tl.float32)
    up = tl.zeros_like(y)
    for first in range(0, K, SPLIT * BLOCK_K):
        k = first + across
        x = tl.load(x_ptr + m * K + k, mask=(m < rows) & (k < K), other=0.0)
        places = n.to(tl.int64) * K + first + down
        mask = (n < outputs) & (first + down < K)
        y = tl.dot(x, tl.load(weight_ptr + places, mask=mask, other=0.0), y)
        if GATED:
            up = tl.dot(x, tl.load(up_ptr + places, mask=mask, other=0.0), up)
    if SPLIT > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    finish_rows(
        (y, up), (m, rows, n, outputs, start),
        x_ptr.dtype.element_ty, low_ptr, (b_ptr, b2_ptr, b3_ptr), bias_ptr, bias2_ptr,
        residual_ptr, y_ptr, N, ACTIVATION, GATED, GAIN, PANELS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def project_tiles(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    wide_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    weight3_ptr: tl.tensor,
    bias3_ptr: tl.tensor,
    weight4_ptr: tl.tensor,
    bias4_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    b3_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    LAYERS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GAIN: tl.constexpr,
    PANELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a batch of new tokens, or a matmul that takes less time than a call of cuBLAS.

    `wide_ptr` gets the values before the activation, which the backward pass reads. The weights of
    gate and up have to be aligned to 16 bytes.
    """
    take_turn(OVERLAP)
    tile = tl.program_id(0) % LAYERS.tiles
    m = tl.program_id(0) // LAYERS.tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    corner, outputs, start = locate_outputs(tile, LAYERS, BLOCK_N)
    weight_ptr = choose(tile, (weight_ptr, weight2_ptr, weight3_ptr, weight4_ptr), LAYERS)
    if bias_ptr is not None:
        bias_ptr = choose(tile, (bias_ptr, bias2_ptr, bias3_ptr, bias4_ptr), LAYERS)
    n = corner + tl.arange(0, BLOCK_N)[None, :]
    if GATED:  # gate and up take turns by column, so that one thread holds both
        column = tl.arange(0, 2 * BLOCK_N)[None, :]
        row = tl.minimum(tile * BLOCK_N + column // 2, N - 1) * K
        apart = N * K
        if weight2_ptr is not None:  # `tl.where` on the pointers would hide their alignment
            apart = (weight2_ptr.to(tl.int64) - weight_ptr.to(tl.int64)) // 16 * 8
        weights = weight_ptr + row + column % 2 * apart
    else:
        weights = weight_ptr + tl.minimum(n, outputs - 1) * K
    k = tl.arange(0, BLOCK_K)
    xs, weights = x_ptr + m * K + k[None, :], weights + k[:, None]
    y = tl.zeros((BLOCK_M, weights.shape[1]), tl.float32)
    for _ in range(K // BLOCK_K):
        # Reading the last row again, in place of a mask, can take three times as long.
        y = tl.dot(tl.load(xs, mask=m < rows, other=0.0), tl.load(weights), y)
        xs, weights = xs + BLOCK_K, weights + BLOCK_K
    if low_ptr is not None:
        cols = tile * BLOCK_N + column // 2 + column % 2 * N if GATED else start + n
        factors = b_ptr, b2_ptr, b3_ptr
        y = add_low_rank(y, low_ptr, factors, m, cols, rows, x_ptr.dtype.element_ty, PANELS)

    up = y
    if GATED:
        y, up = y.reshape(BLOCK_M, BLOCK_N, 2).split()
    y, up = biased(y, up, bias_ptr, bias2_ptr, n, outputs, GATED)
    stored = (m < rows) & (n < outputs)
    if wide_ptr is not None:
        wide_ptr += m * (N * (1 + GATED)) + n
        y, up = y.to(y_ptr.dtype.element_ty), up.to(y_ptr.dtype.element_ty)
        tl.store(wide_ptr, y, mask=stored)
        if GATED:
            tl.store(wide_ptr + N, up, mask=stored)
    y = finish(y.to(tl.float32), up.to(tl.float32), None, None, n, outputs, ACTIVATION, GATED)
    target = m * N + start + n
    if residual_ptr is not None:
        y = y * GAIN + tl.load(residual_ptr + target, mask=stored, other=0.0).to(tl.float32)
    tl.store(y_ptr + target, y, mask=stored)


@triton.jit(do_not_specialize=["rows"])
def project_many(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    bias_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    y_tiles: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    UP_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A gated projection on Hopper. It is persistent, so that loads overlap the activation.

    It doesn't use programmatic dependent launch, which made a whole model's prefill slower.
    """
    across, down = tl.cdiv(N, BLOCK), tl.cdiv(rows, BLOCK)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles are grouped in bands of rows. A band stays in L2 while the weights stream past once.
        band, place = tile // (BAND * across), tile % (BAND * across)
        height = tl.minimum(down - BAND * band, BAND)
        m, n = (BAND * band + place % height) * BLOCK, place // height * BLOCK
        both = tl.zeros((BLOCK, 2 * BLOCK), tl.float32)
        for k in range(0, K, BLOCK_K):
            weights = weight_tiles.load([0, n, k]).reshape(2 * BLOCK, BLOCK_K)
            both = tl.dot(x_tiles.load([m, k]), weights.T, both)
        y, up = both.reshape(BLOCK, 2, BLOCK).permute(0, 2, 1).split()
        if UP_FIRST:
            y, up = up, y
        cols = n + tl.arange(0, BLOCK)[None, :]
        y = finish(y, up, bias_ptr, bias2_ptr, cols, N, ACTIVATION, True)
        y_tiles.store([m, n], y.to(y_tiles.dtype))
