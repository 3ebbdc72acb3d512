"""A LoRA's term inside a kernel.

Up to three LoRAs work beside one matrix: their layers' input, or their outputs side by side. `low`
holds what lies between A and B for all of them, as (rows, the ranks' sum) in float32. A factor is
the one of A and B that faces the matrix. It is read where it lies, in its own dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from .._support.backend import INTERPRETED
from .._support.projection import Projection

HAS_BFLOAT16 = tl.constexpr(not INTERPRETED)


@dataclass(frozen=True)  # Triton 3.6 would forget the names of a tuple's fields
class Panels:
    """Where each LoRA lies, in the matrix and in `low`. Kernels take this as one constant."""

    is_a: bool  # a factor is (rank, width). Otherwise it is (width, rank)
    starts: tuple[int, ...]  # the first column of the matrix
    widths: tuple[int, ...]
    offsets: tuple[int, ...]  # the first column of `low`
    ranks: tuple[int, ...]
    low_width: int
    block: int  # the ranks in one tile


def ranks_of(layers: Sequence[Projection]) -> tuple[int, ...]:
    return tuple([0 if layer.lora is None else layer.lora.a.shape[0] for layer in layers])


def panels_of(widths: Sequence[int], ranks: Sequence[int], is_a: bool = False) -> Panels:
    """For the layers whose rank isn't 0. Each A spans the whole input, and the Bs lie in a row."""
    places = [
        (0 if is_a else sum(widths[:i]), widths[i], sum(ranks[:i]), rank)
        for i, rank in enumerate(ranks)
        if rank
    ]
    block = min(64, max(16, triton.next_power_of_2(max(ranks))))
    starts, widths, offsets, ranks = zip(*places)
    return Panels(is_a, starts, widths, offsets, ranks, sum(ranks), block)


@triton.jit
def in_factor(
    r: tl.tensor, n: tl.tensor, PANELS: tl.constexpr, i: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of ranks `r` at the panel's columns `n`, and their mask."""
    offsets = r * PANELS.widths[i] + n if PANELS.is_a else n * PANELS.ranks[i] + r
    return offsets, (r < PANELS.ranks[i]) & (n >= 0) & (n < PANELS.widths[i])


@triton.jit
def in_low(
    m: tl.tensor, r: tl.tensor, rows: int, PANELS: tl.constexpr, i: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return m * PANELS.low_width + PANELS.offsets[i] + r, (m < rows) & (r < PANELS.ranks[i])


@triton.jit
def wide_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`total + a @ b` for activations of `DTYPE`, with float32's range and 16 bits or more.

    In float16, a young adapter's values would underflow. So the tensor cores get each operand as
    two bfloat16 parts, unless it is one already.
    """
    if DTYPE.is_fp32() or not HAS_BFLOAT16:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
        total = tl.dot(a_high, b_high, total)
        if not a.dtype.is_bf16():
            total = tl.dot((a - a_high.to(tl.float32)).to(tl.bfloat16), b_high, total)
        if not b.dtype.is_bf16():
            total = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.bfloat16), total)
    return total


@triton.jit
def add_panel(
    y: tl.tensor,
    low_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    m: tl.tensor,
    cols: tl.tensor,
    rows: int,
    DTYPE: tl.constexpr,
    PANELS: tl.constexpr,
    i: tl.constexpr,
) -> tl.tensor:
    """`y + low @ factor` for a tile of the matrix: rows `m`, (M, 1), and columns `cols`, (1, N)."""
    for first in tl.range(0, PANELS.ranks[i], PANELS.block, num_stages=1):
        r = first + tl.arange(0, PANELS.block)
        offsets, mask = in_low(m, r[None, :], rows, PANELS, i)
        low = tl.load(low_ptr + offsets, mask=mask, other=0.0)
        places, inside = in_factor(r[:, None], cols - PANELS.starts[i], PANELS, i)
        factor = tl.load(factor_ptr + places, mask=inside, other=0.0)
        if DTYPE.is_bf16():  # the sum is rounded to that anyway
            low, factor = low.to(DTYPE), factor.to(DTYPE)
        y = wide_dot(low, factor, y, DTYPE)
    return y


@triton.jit
def add_low_rank(
    y: tl.tensor,
    low_ptr: tl.tensor,
    factors: tl.tuple,
    m: tl.tensor,
    cols: tl.tensor,
    rows: int,
    DTYPE: tl.constexpr,
    PANELS: tl.constexpr,
) -> tl.tensor:
    for i in tl.static_range(len(PANELS.ranks)):
        y = add_panel(y, low_ptr, factors[i], m, cols, rows, DTYPE, PANELS, i)
    return y


@triton.jit
def low_rank_of_row(
    low_ptr: tl.tensor, factors: tl.tuple, cols: tl.tensor, PANELS: tl.constexpr
) -> tl.tensor:
    """For one row, without tensor cores. The result, (N, block), has yet to be summed."""
    BLOCK: tl.constexpr = PANELS.block
    terms = tl.zeros((cols.shape[0], BLOCK), tl.float32)
    for i in tl.static_range(len(PANELS.ranks)):
        for first in range(0, PANELS.ranks[i], BLOCK):
            r = first + tl.arange(0, BLOCK)[None, :]
            offsets, mask = in_low(0, r, 1, PANELS, i)
            places, inside = in_factor(r, cols[:, None] - PANELS.starts[i], PANELS, i)
            factor = tl.load(factors[i] + places, mask=inside, other=0.0)
            terms += tl.load(low_ptr + offsets, mask=mask, other=0.0) * factor.to(tl.float32)
    return terms
