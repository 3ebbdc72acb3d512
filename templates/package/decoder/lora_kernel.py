"""A LoRA's thin matmuls in Triton. Each reads its matrix once: see `mlp/low_rank.py` for the terms.

    forward:   low = shrink(x, A)      y = expand(y, low, B)
    backward:  dlow = shrink(dy, B)    dx = expand(dx, dlow, A)
               dB = correlate(dy, low) dA = correlate(x, dlow)

`shrink` applies the gain. Dropout's masks apply to a matrix that faces A. Tensors are contiguous.
`low` has the dtype that PEFT would compute in, and the matmuls have its precision.
"""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv, take_turn
from .._support.projection import Projection
from .._support.runtime import autocast_dtype
from ..mlp.low_rank import add_panel, factors_of, in_factor, in_low, panels_of, ranks_of, three
from ..mlp.reference import Steps
from . import lora_tuning as tuning

Layers = Sequence[Projection]


@triton.jit
def load_panel(
    matrix_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    i: tl.constexpr,
) -> tl.tensor:
    offsets, mask = (
        m.to(tl.int64) * WIDTH + PANELS.starts[i] + n,
        (m < rows) & (n < PANELS.widths[i]),
    )
    tile = tl.load(matrix_ptr + offsets, mask=mask, other=0.0)
    if keep_ptr is not None:
        tile = tl.where(tl.load(keep_ptr + offsets, mask=mask, other=0) != 0, tile, 0.0)
    return tile


@triton.jit
def add_product(
    total: tl.tensor, tile: tl.tensor, thin: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """`total + tile @ thin`, with the precision of `DTYPE`."""
    if DTYPE.is_fp32() and tile.dtype.is_bf16():  # three such parts hold a float32 exactly
        high = thin.to(tl.bfloat16)
        rest = thin - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        # Tensor cores truncate as they add, so their sums are short, and start with the least part.
        product = tl.dot(tile, (rest - middle.to(tl.float32)).to(tl.bfloat16))
        total += tl.dot(tile, high, tl.dot(tile, middle, product))
    else:
        total = tl.dot(tile.to(DTYPE), thin.to(DTYPE), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def shrink_few(
    matrix_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    factor2_ptr: tl.tensor,
    factor3_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    keep2_ptr: tl.tensor,
    keep3_ptr: tl.tensor,
    rows: int,
    gain: float,
    gain2: float,
    gain3: float,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a batch of new tokens, a program takes one row of A, so that many SMs share the reading.

    `scale_ptr` is a norm's weight. The matmul that follows divides the sum by the row's RMS.
    """
    factors, keeps = (factor_ptr, factor2_ptr, factor3_ptr), (keep_ptr, keep2_ptr, keep3_ptr)
    gains, column = (gain, gain2, gain3), tl.program_id(0) % PANELS.low_width
    m = tl.program_id(0) // PANELS.low_width * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    take_turn(OVERLAP)
    for i in tl.static_range(len(PANELS.ranks)):
        r = column - PANELS.offsets[i]
        if (r >= 0) & (r < PANELS.ranks[i]):
            total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for first in tl.static_range(0, WIDTH, BLOCK_N):
                n = first + tl.arange(0, BLOCK_N)[None, :]
                a = tl.load(factors[i] + r * WIDTH + n, mask=n < WIDTH, other=0.0).to(tl.float32)
                x = load_panel(matrix_ptr, keeps[i], m, n, rows, WIDTH, PANELS, i)
                if scale_ptr is not None:
                    a *= OFFSET + tl.load(scale_ptr + n, mask=n < WIDTH, other=0.0).to(tl.float32)
                total += a * x.to(tl.float32)
            low = tl.sum(total, 1, keep_dims=True) * gains[i]
            tl.store(low_ptr + m * PANELS.low_width + column, low, mask=m < rows)


@triton.jit(do_not_specialize=["rows"])
def shrink_many(
    matrix_ptr: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    factor2_ptr: tl.tensor,
    factor3_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    keep2_ptr: tl.tensor,
    keep3_ptr: tl.tensor,
    rows: int,
    gain: float,
    gain2: float,
    gain3: float,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A panel's ranks are in `PARTS` blocks. Programs that share rows run together, through L2."""
    factors, keeps = (factor_ptr, factor2_ptr, factor3_ptr), (keep_ptr, keep2_ptr, keep3_ptr)
    gains, group = (gain, gain2, gain3), tl.program_id(0) // PARTS
    m = group // len(PANELS.ranks) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    r = tl.program_id(0) % PARTS * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    for i in tl.static_range(len(PANELS.ranks)):
        if group % len(PANELS.ranks) == i:
            low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
            for first in tl.range(0, PANELS.widths[i], BLOCK_N, num_stages=STAGES):
                n = first + tl.arange(0, BLOCK_N)
                tile = load_panel(matrix_ptr, keeps[i], m, n[None, :], rows, WIDTH, PANELS, i)
                places, inside = in_factor(r, n[:, None], PANELS, i)
                factor = tl.load(factors[i] + places, mask=inside, other=0.0)
                low = add_product(low, tile, factor, low_ptr.dtype.element_ty)
            offsets, mask = in_low(m, r, rows, PANELS, i)
            tl.store(low_ptr + offsets, low * gains[i], mask=mask)


@triton.jit(do_not_specialize=["rows"])
def expand_tiles(
    matrix_ptr: tl.tensor,
    low_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    y_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    factor2_ptr: tl.tensor,
    factor3_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    keep2_ptr: tl.tensor,
    keep3_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    GAIN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The residual is added last. Added before, its rounding would swallow a small LoRA's term."""
    factors, keeps = (factor_ptr, factor2_ptr, factor3_ptr), (keep_ptr, keep2_ptr, keep3_ptr)
    across = (WIDTH + BLOCK_N - 1) // BLOCK_N
    m = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first = tl.program_id(0) % across * BLOCK_N
    cols = first + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = m.to(tl.int64) * WIDTH + cols, (m < rows) & (cols < WIDTH)
    y = tl.load(matrix_ptr + offsets, mask=mask, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    terms = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for i in tl.static_range(len(PANELS.ranks)):
        if keeps[i] is not None:
            term = add_panel(terms, low_ptr, factors[i], m, cols, rows, y.dtype, PANELS, i)
            terms = tl.where(tl.load(keeps[i] + offsets, mask=mask, other=0) != 0, term, terms)
        elif (first < PANELS.starts[i] + PANELS.widths[i]) & (first + BLOCK_N > PANELS.starts[i]):
            terms = add_panel(terms, low_ptr, factors[i], m, cols, rows, y.dtype, PANELS, i)
    terms += y.to(tl.float32)
    if residual_ptr is not None:
        terms = terms * GAIN + residual.to(tl.float32)
    tl.store(y_ptr + offsets, terms, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def correlate_columns(
    matrix_ptr: tl.tensor,
    low_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad2_ptr: tl.tensor,
    grad3_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    keep2_ptr: tl.tensor,
    keep3_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    PANELS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program sums over all rows, in order, so the result is the same from run to run."""
    grads, keeps = (grad_ptr, grad2_ptr, grad3_ptr), (keep_ptr, keep2_ptr, keep3_ptr)
    group = tl.program_id(0) // PARTS
    first = group // len(PANELS.ranks) * BLOCK_N
    n = first + tl.arange(0, BLOCK_N)
    r = tl.program_id(0) % PARTS * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    for i in tl.static_range(len(PANELS.ranks)):
        if (group % len(PANELS.ranks) == i) & (first < PANELS.widths[i]):
            grad = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
            for top in tl.range(0, rows, BLOCK_M, num_stages=STAGES):
                m = top + tl.arange(0, BLOCK_M)[:, None]
                tile = load_panel(matrix_ptr, keeps[i], m, n[None, :], rows, WIDTH, PANELS, i)
                offsets, mask = in_low(m, r, rows, PANELS, i)
                low = tl.load(low_ptr + offsets, mask=mask, other=0.0)
                grad = add_product(grad, tile.T, low, low.dtype)
            places, inside = in_factor(r, n[:, None], PANELS, i)
            tl.store(grads[i] + places, grad, mask=inside)


def shrink(x: Tensor, layers: Layers, steps: Steps, training: bool) -> Tensor:
    """`low`. One row may come with the `scale` and `offset` of a norm, and then stays in float32.

    In bfloat16, inference needs no wider dtype: it has float32's range, and `add_panel` rounds.
    """
    a: Any = factors_of(layers, True)[0]
    is_wide = (autocast_dtype(x) or a.dtype) != x.dtype and (training or x.dtype != torch.bfloat16)
    dtype = torch.float32 if is_wide or steps.scale is not None else x.dtype
    if tuning.are_few(x.numel() // x.shape[-1], max(ranks_of(layers))):
        return _shrink(shrink_few, (x, steps.scale), layers, True, dtype, OFFSET=steps.offset)
    return _shrink(shrink_many, (x,), layers, True, dtype)


def shrink_gradient(dy: Tensor, low: Tensor, layers: Layers) -> Tensor:
    return _shrink(shrink_many, (dy,), layers, False, low.dtype)


def _shrink(
    kernel: Any, given: tuple, layers: Layers, is_a: bool, dtype: torch.dtype, **variant: Any
) -> Tensor:
    rows, sizes = _sizes(given[0], dtype, layers, is_a)
    launch, programs = _plan(kernel, rows, *sizes, **variant)
    low = given[0].new_empty(rows, launch.settings["PANELS"].low_width, dtype=dtype)
    gains = three([float(layer.lora.gain) for layer in layers if layer.lora], 0.0)
    launch(programs, (*given, low, *factors_of(layers, is_a), *_keeps(layers, is_a)), rows, *gains)
    return low


def expand(matrix: Tensor, low: Tensor, layers: Layers, is_a: bool, steps: Steps) -> Tensor:
    """`matrix + low @ factors`, and then the `residual` and `gain` of `steps`.

    It isn't done in place, since selective checkpointing may hand `matrix` out a second time.
    """
    rows, sizes = _sizes(matrix, matrix.dtype, layers, is_a)
    launch, programs = _plan(expand_tiles, rows, *sizes, GAIN=steps.gain)
    y = torch.empty_like(matrix if steps.residual is None else steps.residual)
    tensors = matrix, low, steps.residual, y, *factors_of(layers, is_a), *_keeps(layers, is_a)
    launch(programs, tensors, rows)
    return y


def correlate(matrix: Tensor, low: Tensor, layers: Layers, is_a: bool) -> list[Any]:
    """The gradient of each factor, in its own dtype."""
    rows, sizes = _sizes(matrix, low.dtype, layers, is_a)
    launch, programs = _plan(correlate_columns, rows, *sizes)
    grads = [None if f is None else torch.empty_like(f) for f in factors_of(layers, is_a)]
    launch(programs, (matrix, low, *grads, *_keeps(layers, is_a)), rows)
    return grads


def _sizes(matrix: Tensor, dtype: torch.dtype, layers: Layers, is_a: bool) -> tuple[int, tuple]:
    """The rows, and the rest of `_plan`'s arguments, for a matmul with the precision of `dtype`."""
    widths = tuple([layer.inputs() if is_a else layer.outputs() for layer in layers])
    has_tensor_cores = dtype != torch.float32 or matrix.dtype == torch.bfloat16
    is_masked = any(keep is not None for keep in _keeps(layers, is_a))
    sizes = widths, ranks_of(layers), is_a, is_masked, has_tensor_cores, matrix.get_device()
    return matrix.numel() // matrix.shape[-1], sizes


def _keeps(layers: Layers, is_a: bool) -> list[Optional[Tensor]]:
    return three([layer.lora.keep for layer in layers if layer.lora and is_a])


@functools.lru_cache(maxsize=4096)
def _plan(
    kernel: Any,
    rows: int,
    widths: tuple[int, ...],
    ranks: tuple[int, ...],
    is_a: bool,
    is_masked: bool,
    has_tensor_cores: bool,
    device: int,
    **variant: Any,
) -> tuple[Launch, int]:
    """The launch, and its number of programs."""
    panels, width = panels_of(widths, ranks, is_a), widths[0] if is_a else sum(widths)
    if kernel is shrink_few:
        tile = tuning.few_settings(rows, width, panels.low_width)
        programs = cdiv(rows, tile["BLOCK_M"]) * panels.low_width
    elif kernel is expand_tiles:
        tile = tuning.expand_settings(has_tensor_cores)
        programs = cdiv(rows, tile["BLOCK_M"]) * cdiv(width, tile["BLOCK_N"])
    else:
        parts, owns_rows = cdiv(max(ranks), panels.block), kernel is shrink_many
        blocks = cdiv(rows if owns_rows else max(panels.widths), tuning.OWN)
        programs = blocks * len(panels.ranks) * parts
        length = max(panels.widths) if owns_rows else rows
        step, stages = tuning.loop_settings(
            kernel.__name__, programs, length, panels.block, is_masked, has_tensor_cores, device
        )
        m, n = (tuning.OWN, step) if owns_rows else (step, tuning.OWN)
        tile = {
            "PARTS": parts,
            "BLOCK_R": panels.block,
            "BLOCK_M": m,
            "BLOCK_N": n,
            "STAGES": stages,
        }
    return cached_launch(kernel, WIDTH=width, PANELS=panels, **variant, **tile), programs
