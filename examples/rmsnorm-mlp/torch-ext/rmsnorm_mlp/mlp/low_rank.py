"""A LoRA's term inside a kernel.

Up to three LoRAs work beside one matrix: their layers' input, or their outputs side by side. `low`
holds what lies between A and B for all of them, as (rows, the ranks' sum). A factor is
the one of A and B that faces the matrix. It is read where it lies, in its own dtype.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Optional

import triton
import triton.language as tl
from torch import Tensor

from .._support.projection import Projection


@dataclass(frozen=True)  # Triton 3.6 would forget the names of a tuple's fields
class Panels:
    """Where each LoRA lies, in the matrix and in `low`. Kernels take this as one constant."""

    is_a: bool  # a factor is (rank, width). Otherwise it is (width, rank)
    starts: tuple[int, ...]  # the first column of the matrix
    widths: tuple[int, ...]
    offsets: tuple[int, ...]  # the first column of `low`
    ranks: tuple[int, ...]
    low_width: int
    widest: int  # the largest rank, rounded up to a power of two
    block: int  # the ranks in one tile


def three(values: Sequence[Any], absent: Any = None) -> list[Any]:
    """A kernel has arguments for three LoRAs or parts, however many there are."""
    return [*values, absent, absent, absent][:3]


def factors_of(layers: Sequence[Projection], is_a: bool = False) -> list[Optional[Tensor]]:
    return three([layer.lora.a if is_a else layer.lora.b for layer in layers if layer.lora])


def ranks_of(layers: Sequence[Projection]) -> tuple[int, ...]:
    return tuple([0 if layer.lora is None else layer.lora.a.shape[0] for layer in layers])


def panels_of(widths: Sequence[int], ranks: Sequence[int], is_a: bool = False) -> Panels:
    """For the layers whose rank isn't 0. Each A spans the whole input, and the Bs lie in a row."""
    places = [
        (0 if is_a else sum(widths[:i]), widths[i], sum(ranks[:i]), rank)
        for i, rank in enumerate(ranks)
        if rank
    ]
    widest = max(16, triton.next_power_of_2(max(ranks)))
    starts, widths, offsets, ranks = zip(*places)
    return Panels(is_a, starts, widths, offsets, ranks, sum(ranks), widest, min(64, widest))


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
    """`y + low @ factor` for a tile of the matrix: rows `m`, (M, 1), and columns `cols`, (1, N).

    The operands are rounded to the matrix's `DTYPE`, as the sum will be.
    """
    for first in tl.range(0, PANELS.ranks[i], PANELS.block, num_stages=1):
        r = first + tl.arange(0, PANELS.block)
        offsets, mask = in_low(m, r[None, :], rows, PANELS, i)
        low = tl.load(low_ptr + offsets, mask=mask, other=0.0)
        places, inside = in_factor(r[:, None], cols - PANELS.starts[i], PANELS, i)
        factor = tl.load(factor_ptr + places, mask=inside, other=0.0)
        if DTYPE.is_fp16() and low.dtype.is_fp32():  # `low` may be too large for float16
            excess = tl.maximum(tl.max(tl.abs(low)) / 32768, 1.0)
            low, factor = low / excess, factor * excess
        y = tl.dot(low.to(DTYPE), factor.to(DTYPE), y, input_precision="ieee")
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
def load_for_row(
    low_ptr: tl.tensor,
    factors: tl.tuple,
    start: tl.tensor,
    BLOCK_N: tl.constexpr,
    PANELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One row's `low`, (1, ranks), and B, (N, ranks), for the tile whose first column is `start`.

    There is no arithmetic on the values, so the kernel needn't wait for them until its end.
    """
    lows, bs, rank, left = low_ptr, factors[0], 0, 0
    for i in tl.static_range(len(PANELS.ranks)):
        first = start - PANELS.starts[i]
        if (first >= 0) & (first < PANELS.widths[i]):
            lows, bs = low_ptr + PANELS.offsets[i], factors[i] + first * PANELS.ranks[i]
            rank, left = PANELS.ranks[i], PANELS.widths[i] - first
    n, r = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, PANELS.widest)[None, :]
    b = tl.load(bs + n * rank + r, mask=(n < left) & (r < rank), other=0.0)
    return tl.load(lows + r, mask=r < rank, other=0.0), b
