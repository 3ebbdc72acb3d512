"""Reductions over more than one program can hold: a wide row, several rows, or a whole tensor.

The same kernel is launched several times. In each pass, a program stores its part of the
reductions that are due, and `merge_parts` then puts each total in place of its first part, where
later passes read it. Parts are merged in a fixed order, so results repeat bit for bit. If a program
can hold a whole row there is one pass, and nothing is stored.

The scratch memory is [totals, reductions, 2, parts]. Some reductions keep two numbers a part.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import maths
from .launch import Launch, cdiv, take_turn
from .tiling import Grid, Tiling, Tuning

LARGEST_TILE = 32768  # that fits in a program's registers
MERGED_AT_ONCE = 4096


@dataclass(frozen=True)
class Pass:
    reductions: int  # none if a program holds whole rows
    done: int = 0  # a bit for each reduction
    due: int = 0
    is_last: bool = True


class Row(NamedTuple):
    """A tile's place among all that is reduced with it."""

    in_row: tl.tensor  # [1, columns]
    is_row: tl.tensor  # [rows, 1], as are the next two
    start_ptr: tl.tensor
    part: tl.tensor
    parts: tl.tensor
    count: tl.tensor  # of elements, in all parts
    own_count: tl.tensor


@triton.jit
def locate(
    scratch_ptr: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    in_row: tl.tensor,
    col_block: tl.tensor,
    repeats: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    PASS: tl.constexpr,
) -> Row:
    """Each `repeats` rows are reduced together."""
    part = row % repeats * (parts // repeats) + col_block
    start = (row // repeats).to(tl.int64) * parts * (2 * PASS.reductions)
    count = tl.cast(width, tl.float32) * repeats
    own_count = tl.minimum(width - col_block * in_row.shape[1], in_row.shape[1]).to(tl.float32)
    return Row(
        in_row, is_row, scratch_ptr + start, part, tl.cast(parts, tl.int64), count, own_count
    )


@triton.jit
def _shared(own: tl.tensor, row: Row, PLACE: tl.constexpr, PASS: tl.constexpr) -> tl.tensor:
    """Stores this program's part if it is due. Returns the total if that is done, or else `own`."""
    if (PASS.due >> (PLACE // 2)) & 1:
        tl.store(row.start_ptr + PLACE * row.parts + row.part, own, row.is_row)
    if (PASS.done >> (PLACE // 2)) & 1:
        own = tl.load(row.start_ptr + PLACE * row.parts, row.is_row, other=0.0)
    return own


@triton.jit
def total(x: tl.tensor, row: Row, SLOT: tl.constexpr, PASS: tl.constexpr) -> tl.tensor:
    return _shared(maths.row_sum(x, row.in_row), row, 2 * SLOT, PASS)


@triton.jit
def largest(x: tl.tensor, row: Row, SLOT: tl.constexpr, PASS: tl.constexpr) -> tl.tensor:
    return _shared(maths.row_max(x, row.in_row), row, 2 * SLOT, PASS)


@triton.jit
def first(chosen: tl.tensor, row: Row, SLOT: tl.constexpr, PASS: tl.constexpr) -> tl.tensor:
    rank = -row.part.to(tl.float32)
    earliest = largest(tl.where(chosen, rank, float("-inf")), row, SLOT, PASS)
    return maths.first_in_row(chosen) & (rank == earliest)


@triton.jit
def only_once(x: tl.tensor, row: Row) -> tl.tensor:
    """`x` at the first of the elements that are reduced together, and zero at the others."""
    return tl.where((row.part == 0) & (tl.arange(0, row.in_row.shape[1])[None, :] == 0), x, 0.0)


@triton.jit
def total_of_squares(
    x: tl.tensor, centre: tl.tensor, row: Row, SLOT: tl.constexpr, PASS: tl.constexpr
) -> tl.tensor:
    """Of `x - centre`. Parts are taken about their own means, as `centre` may not be known yet."""
    if PASS.reductions == 0:
        result = total((x - centre) * (x - centre), row, SLOT, PASS)
    else:
        mean = maths.row_sum(x, row.in_row) / row.own_count
        squares = _shared(maths.row_sum((x - mean) * (x - mean), row.in_row), row, 2 * SLOT, PASS)
        distance = _shared(mean, row, 2 * SLOT + 1, PASS) - centre
        result = squares + row.count * distance * distance
    return result


@triton.jit
def total_of_exps(
    x: tl.tensor, shift: tl.tensor, row: Row, SLOT: tl.constexpr, PASS: tl.constexpr
) -> tl.tensor:
    """Of `x - shift`. Parts are shifted by their own maxima, as `shift` may not be known yet."""
    if PASS.reductions == 0:
        result = total(tl.exp(x - shift), row, SLOT, PASS)
    else:
        peak = maths.row_max(x, row.in_row)
        powers = _shared(maths.row_sum(tl.exp(x - _finite(peak)), row.in_row), row, 2 * SLOT, PASS)
        result = powers * tl.exp(_finite(_shared(peak, row, 2 * SLOT + 1, PASS)) - shift)
    return result


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit(do_not_specialize=["totals", "parts", "repeats", "width", "block_cols"])
def merge_parts(
    scratch_ptr: tl.tensor,
    totals: tl.int64,
    parts: tl.int64,
    repeats: tl.int64,
    width: tl.int64,
    block_cols: tl.int64,
    KIND: tl.constexpr,
    SLOT: tl.constexpr,
    REDUCTIONS: tl.constexpr,
    BLOCK_TOTALS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    which = tl.program_id(0).to(tl.int64) * BLOCK_TOTALS + tl.arange(0, BLOCK_TOTALS)[:, None]
    values_ptr = scratch_ptr + (which * REDUCTIONS + SLOT) * 2 * parts
    centres_ptr, is_total = values_ptr + parts, which < totals
    if KIND == "exps":
        centre = _largest_part(centres_ptr, is_total, parts, BLOCK_PARTS)
    if KIND == "squares":
        sums = tl.zeros((BLOCK_TOTALS, BLOCK_PARTS), tl.float32)
        for start in range(0, parts, BLOCK_PARTS):
            part = start + tl.arange(0, BLOCK_PARTS)[None, :]
            means = tl.load(centres_ptr + part, is_total & (part < parts), other=0.0)
            sums += means * _columns_in(part, parts // repeats, width, block_cols)
        centre = tl.sum(sums, axis=1, keep_dims=True) / (repeats * width).to(tl.float32)

    if KIND == "max":
        result = _largest_part(values_ptr, is_total, parts, BLOCK_PARTS)
    else:
        sums = tl.zeros((BLOCK_TOTALS, BLOCK_PARTS), tl.float32)
        for start in range(0, parts, BLOCK_PARTS):
            part = start + tl.arange(0, BLOCK_PARTS)[None, :]
            mask = is_total & (part < parts)
            values = tl.load(values_ptr + part, mask, other=0.0)
            if KIND == "exps":
                values *= tl.exp(tl.load(centres_ptr + part, mask, other=0.0) - _finite(centre))
            if KIND == "squares":
                distance = tl.load(centres_ptr + part, mask, other=0.0) - centre
                values += (
                    _columns_in(part, parts // repeats, width, block_cols) * distance * distance
                )
            sums += tl.where(mask, values, 0.0)
        result = tl.sum(sums, axis=1, keep_dims=True)
    tl.debug_barrier()  # the first part has been read
    tl.store(values_ptr, result, is_total)
    if KIND == "exps" or KIND == "squares":
        tl.store(centres_ptr, centre, is_total)


@triton.jit
def _largest_part(
    parts_ptr: tl.tensor, is_total: tl.tensor, parts: tl.tensor, BLOCK_PARTS: tl.constexpr
) -> tl.tensor:
    peaks = tl.full((is_total.shape[0], BLOCK_PARTS), float("-inf"), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[None, :]
        found = tl.load(parts_ptr + part, is_total & (part < parts), other=float("-inf"))
        peaks = maths.maximum(peaks, found)
    return maths.row_max(peaks, is_total)


@triton.jit
def _columns_in(
    part: tl.tensor, col_blocks: tl.tensor, width: tl.tensor, block_cols: tl.tensor
) -> tl.tensor:
    is_last = (part.to(tl.int32) + 1) % col_blocks.to(tl.int32) == 0
    return tl.where(is_last, width - (col_blocks - 1) * block_cols, block_cols).to(tl.float32)


@functools.cache
def _merging(kind: str, slot: int, reductions: int, block: int) -> Launch:
    tile = {"BLOCK_TOTALS": MERGED_AT_ONCE // block, "BLOCK_PARTS": block, "num_warps": 8}
    return Launch(merge_parts, KIND=kind, SLOT=slot, REDUCTIONS=reductions, **tile)


def merge(scratch: Tensor, kind: str, slot: int, repeats: int, width: int, block_cols: int) -> None:
    totals, reductions, _, parts = scratch.shape
    block = min(max(16, 1 << (parts - 1).bit_length()), MERGED_AT_ONCE)
    programs, sizes = cdiv(totals * block, MERGED_AT_ONCE), (repeats, width, block_cols)
    _merging(kind, slot, reductions, block)(programs, (scratch,), totals, parts, *sizes)


class Passes:
    """A `Tiling` whose launch is as many passes as the sizes need."""

    def __init__(
        self,
        kernel: Any,
        tuning: Tuning,
        reductions: Sequence[tuple[str, int]],
        *,
        ends_reduced: bool = False,
        **options: Any,
    ) -> None:
        """`reductions` has the kind of each slot, and the pass in which it is due.

        `ends_reduced` says that no result has columns, so the last pass needn't visit them.
        """
        self.reductions, self.ends_reduced = reductions, ends_reduced
        self.whole = Tiling(kernel, tuning, whole_rows=True, PASS=Pass(0), **options)
        self.split, done = [], 0
        for number in range(len({when for _, when in reductions}) + 1):
            due = sum(1 << slot for slot, (_, when) in enumerate(reductions) if when == number)
            this = Pass(len(reductions), done, due, is_last=not due)
            self.split.append(Tiling(kernel, tuning, PASS=this, **options))
            done |= due
        self.grid = functools.lru_cache(maxsize=4096)(self._grid)

    def _grid(
        self, rows: int, width: int, others: int = 1, repeats: int = 1, device: int = -1
    ) -> Grid:
        """Each `repeats` of the `rows * others` rows are reduced together."""
        tile = triton.next_power_of_2(width) * self.whole.taps * self.whole.least_rows(rows)
        fits = repeats == 1 and tile <= LARGEST_TILE // (1 + self.whole.crossed)
        tilings = [self.whole] if fits and self.reductions else self.split
        *collecting, last = (tiling.grid(rows, width, others, device) for tiling in tilings)
        totals, parts = rows * others // repeats, repeats * last.col_blocks
        last_blocks = 1 if self.ends_reduced else last.col_blocks

        def launch(programs: int, tensors: tuple, *scalars: float) -> None:
            scratch = next(tensor for tensor in tensors if tensor is not None)  # a placeholder
            if collecting:
                shape = totals, len(self.reductions), 2, parts
                scratch = scratch.new_empty(shape, dtype=torch.float32)
            operands = (*tensors, scratch)
            for number, grid in enumerate(collecting):
                grid.launch(programs, operands, grid.col_blocks, repeats, parts, *scalars)
                for slot, (kind, when) in enumerate(self.reductions):
                    if when == number:
                        merge(
                            scratch, kind, slot, repeats, width, grid.launch.settings["BLOCK_COLS"]
                        )
            programs = programs // last.col_blocks * last_blocks
            last.launch(programs, operands, last_blocks, repeats, parts, *scalars)

        return last._replace(launch=launch)  # type: ignore[arg-type]
