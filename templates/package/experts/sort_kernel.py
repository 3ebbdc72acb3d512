"""Sorting slots by expert, on the device. A slot is one of a token's choices.

Each expert's rows start at a multiple of `block`, so that no tile of a matmul spans two experts.
The sort is stable and uses no atomics, so every later sum adds in the same order.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from .tuning import SORT_PROGRAMS, SORT_STEP


class Order(NamedTuple):
    rows: Tensor  # each slot's row, or -1 if its expert isn't here
    slots: Tensor  # each row's slot, unset in the padding
    owners: Tensor  # each block's expert
    bounds: Tensor  # each expert's first row and its end, then the number of rows in use
    block: int
    top_k: int


@triton.jit
def chosen(
    index_ptr: tl.tensor, slot: tl.tensor, end: int, EXPERTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slots' experts, and which are here. Expert parallelism marks the others as too high."""
    expert = tl.load(index_ptr + slot, mask=slot < end, other=-1)
    here = (expert >= 0) & (expert < EXPERTS)
    return tl.where(here, expert, -1).to(tl.int32), here


@triton.jit
def count(expert: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    # Every sum here is down the first axis, which stays inside a thread.
    return tl.sum((expert[:, None] == tl.arange(0, BINS)[None, :]).to(tl.int32), 0)


@triton.jit
def count_span(
    index_ptr: tl.tensor,
    slots: int,
    span: int,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    counts = tl.zeros((BINS,), tl.int32)
    for step in range(0, span, STEP):
        slot = tl.program_id(0) * span + step + tl.arange(0, STEP)
        expert, _ = chosen(index_ptr, slot, slots, EXPERTS)
        counts += count(expert, BINS)
    return counts


@triton.jit(do_not_specialize=["slots", "span"])
def count_slots(
    index_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    slots: int,
    span: int,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    counts = count_span(index_ptr, slots, span, EXPERTS, BINS, STEP)
    tl.store(counts_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["slots", "span", "block"])
def place_slots(
    index_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    slots: int,
    span: int,
    block: int,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A lone program has no `counts_ptr`, and counts for itself."""
    take_turn(OVERLAP)
    bins, lane = tl.arange(0, BINS), tl.arange(0, STEP)
    earlier = tl.zeros((BINS,), tl.int32)
    if counts_ptr is None:
        totals = count_span(index_ptr, slots, span, EXPERTS, BINS, STEP)
    else:
        totals = tl.zeros((BINS,), tl.int32)
        for first in range(0, tl.num_programs(0), 32):
            other = first + tl.arange(0, 32)[:, None]
            counts = tl.load(counts_ptr + other * BINS + bins, other < tl.num_programs(0), other=0)
            totals += tl.sum(counts, 0)
            earlier += tl.sum(tl.where(other < tl.program_id(0), counts, 0), 0)
    padded = (totals + block - 1) // block * block
    starts = tl.cumsum(padded, 0) - padded
    if tl.program_id(0) == 0:
        tl.store(bounds_ptr + 2 * bins, starts, mask=bins < EXPERTS)
        tl.store(bounds_ptr + 2 * bins + 1, starts + totals, mask=bins < EXPERTS)
        tl.store(bounds_ptr + 2 * EXPERTS, tl.sum(padded))

    free = starts + earlier
    for step in range(0, span, STEP):
        slot = tl.program_id(0) * span + step + lane
        expert, here = chosen(index_ptr, slot, slots, EXPERTS)
        ahead = (expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])
        row = tl.gather(free, tl.maximum(expert, 0), 0) + tl.sum(ahead.to(tl.int32), 0)
        free += count(expert, BINS)
        tl.store(rows_ptr + slot, tl.where(here, row, -1), mask=slot < slots)
        tl.store(slots_ptr + row, slot, mask=here)
        tl.store(owners_ptr + row // block, expert, mask=here & (row % block == 0))


def sort(index: Tensor, experts: int, block: int) -> Order:
    slots = index.numel()
    blocks = (slots + min(experts, slots) * (block - 1)) // block  # at most
    sizes = (slots, blocks * block, blocks, 2 * experts + 1)
    tables = [index.new_empty(size, dtype=torch.int32) for size in sizes]
    span = cdiv(slots, SORT_STEP * SORT_PROGRAMS) * SORT_STEP
    programs = cdiv(slots, span)
    first, second = _launches(experts)
    counts = None
    if programs > 1:
        counts = index.new_empty(programs * first.settings["BINS"], dtype=torch.int32)
        first(programs, (index, counts), slots, span)
    second(programs, (index, counts, *tables), slots, span, block)
    rows, row_slots, owners, bounds = tables
    return Order(rows, row_slots, owners, bounds, block, index.shape[-1])


@functools.cache
def _launches(experts: int) -> tuple[Launch, Launch]:
    sizes = {"EXPERTS": experts, "BINS": triton.next_power_of_2(experts), "STEP": SORT_STEP}
    return Launch(count_slots, **sizes), Launch(place_slots, **sizes)
