"""The steps around the grouped matmuls that only move and scale rows. Sums are in float32."""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from . import tuning
from .gate_kernel import columns
from .gates import Gate, constants
from .sort_kernel import Order


@triton.jit(do_not_specialize=["tokens"])
def sum_slots(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    across = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    token = tl.program_id(0) // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column, exists = columns(tl.program_id(0) % across, WIDTH, None, BLOCK_COLS)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = tl.load(rows_ptr + slot, mask=token < tokens, other=-1).to(tl.int64)
        x = tl.load(x_ptr + row * WIDTH + column, (row >= 0) & exists, other=0.0).to(tl.float32)
        if shares_ptr is not None:
            x *= tl.load(shares_ptr + slot, mask=row >= 0, other=0.0).to(tl.float32)
        total += x
    tl.store(y_ptr + token.to(tl.int64) * WIDTH + column, total, mask=(token < tokens) & exists)


@triton.jit
def sorted_rows(
    first: tl.tensor,
    slots_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    block: int,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The expert, the rows from `first` on, their slots, and which rows aren't padding."""
    expert = tl.load(owners_ptr + first // block)
    row = first + tl.arange(0, BLOCK_ROWS)[:, None]
    filled = row < tl.load(bounds_ptr + 2 * expert + 1)
    slot = tl.load(slots_ptr + row, mask=filled, other=0)
    return expert, row.to(tl.int64), slot.to(tl.int64), filled


@triton.jit(do_not_specialize=["block"])
def gather_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    block: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_ROWS
    if first < tl.load(bounds_ptr + 2 * EXPERTS):
        _, row, slot, filled = sorted_rows(
            first, slots_ptr, owners_ptr, bounds_ptr, block, BLOCK_ROWS
        )
        for tile in range(tl.cdiv(WIDTH, BLOCK_COLS)):
            column, exists = columns(tile, WIDTH, None, BLOCK_COLS)
            # Each token is read `TOP_K` times, so the writes mustn't push it out of L2.
            x = tl.load(x_ptr + slot // TOP_K * WIDTH + column, filled & exists, other=0.0)
            tl.store(
                y_ptr + row * WIDTH + column, x, exists[None, :], eviction_policy="evict_first"
            )


@triton.jit(do_not_specialize=["block"])
def gate_backward(
    dhidden_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    down_bias_ptr: tl.tensor,
    dsaved_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    dshares_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    block: int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTER: tl.constexpr,
    TOP_K: tl.constexpr,
    GATE: tl.constexpr,
    SETTINGS: tl.constexpr,
    PAIRING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """`dhidden` is `dy` through the down projection, before the routing weight (the share).

    A share's gradient is then `dhidden . hidden`, so no expert's output has to be kept. The
    `hidden` that is stored has the share in it, for the down projection's gradient.
    """
    first = tl.program_id(0) * BLOCK_ROWS
    if first < tl.load(bounds_ptr + 2 * EXPERTS):
        expert, row, slot, filled = sorted_rows(
            first, slots_ptr, owners_ptr, bounds_ptr, block, BLOCK_ROWS
        )
        share = tl.load(shares_ptr + slot, mask=filled, other=0.0).to(tl.float32)
        dshare = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
        for tile in range(tl.cdiv(WIDTH, BLOCK_COLS)):
            column, exists = columns(tile, WIDTH, None, BLOCK_COLS)
            dhidden = tl.load(dhidden_ptr + row * WIDTH + column, filled & exists, other=0.0)
            if PAIRING == "interleaved":
                pair, paired = columns(tile, 2 * WIDTH, None, 2 * BLOCK_COLS)
                both = tl.load(saved_ptr + slot * (2 * WIDTH) + pair, filled & paired, other=0.0)
                gate, up = both.reshape(BLOCK_ROWS, BLOCK_COLS, 2).split()
            elif PAIRING == "halves":
                gates = saved_ptr + slot * (2 * WIDTH) + column
                gate = tl.load(gates, filled & exists, other=0.0)
                up = tl.load(gates + WIDTH, filled & exists, other=0.0)
            else:
                gate = tl.load(saved_ptr + slot * WIDTH + column, filled & exists, other=0.0)
                up = gate
            hidden, gate_slope, up_slope = GATE(gate.to(tl.float32), up.to(tl.float32), SETTINGS)
            dhidden = dhidden.to(tl.float32)
            dshare += dhidden * hidden
            dgate, dup = share * dhidden * gate_slope, share * dhidden * up_slope
            if hidden_ptr is not None:
                tl.store(hidden_ptr + row * WIDTH + column, share * hidden, mask=exists[None, :])
            if dsaved_ptr is not None:
                if PAIRING == "interleaved":
                    dboth = tl.interleave(dgate, dup)
                    tl.store(dsaved_ptr + row * (2 * WIDTH) + pair, dboth, mask=paired[None, :])
                elif PAIRING == "halves":
                    dgates = dsaved_ptr + row * (2 * WIDTH) + column
                    tl.store(dgates, dgate, mask=exists[None, :])
                    tl.store(dgates + WIDTH, dup, mask=exists[None, :])
                else:
                    tl.store(dsaved_ptr + row * WIDTH + column, dgate, mask=exists[None, :])
        if dshares_ptr is not None:
            if down_bias_ptr is not None:
                for tile in range(tl.cdiv(OUTER, BLOCK_COLS)):
                    column, exists = columns(tile, OUTER, None, BLOCK_COLS)
                    dy = tl.load(
                        dy_ptr + slot // TOP_K * OUTER + column, filled & exists, other=0.0
                    )
                    bias = tl.load(down_bias_ptr + expert * OUTER + column, exists, other=0.0)
                    dshare += dy.to(tl.float32) * bias.to(tl.float32)
            tl.store(dshares_ptr + slot, tl.sum(dshare, 1, keep_dims=True), mask=filled)


@triton.jit
def sum_expert_rows(
    x_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    y_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    across = (WIDTH + BLOCK_COLS - 1) // BLOCK_COLS
    expert = tl.program_id(0) // across
    column, exists = columns(tl.program_id(0) % across, WIDTH, None, BLOCK_COLS)
    start, end = tl.load(bounds_ptr + 2 * expert), tl.load(bounds_ptr + 2 * expert + 1)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for first in range(start, end, BLOCK_ROWS):
        row = (first + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
        x = tl.load(x_ptr + row * WIDTH + column, (row < end) & exists, other=0.0).to(tl.float32)
        if shares_ptr is not None:
            slot = tl.load(slots_ptr + row, mask=row < end, other=0)
            x *= tl.load(shares_ptr + slot, mask=row < end, other=0.0).to(tl.float32)
        total += x
    tl.store(y_ptr + expert * WIDTH + column, tl.sum(total, 0), mask=exists)


def sum_by_token(x: Tensor, order: Order, shares: Optional[Tensor] = None) -> Tensor:
    """Each token's sum over its sorted rows."""
    tokens, width = len(order.rows) // order.top_k, x.shape[1]
    y = x.new_empty((tokens, width))
    launch = _launch(sum_slots, width, TOP_K=order.top_k)
    down = cdiv(tokens, launch.settings["BLOCK_ROWS"])
    launch(down * cdiv(width, launch.settings["BLOCK_COLS"]), (x, order.rows, shares, y), tokens)
    return y


def sum_by_expert(x: Tensor, order: Order, shares: Optional[Tensor] = None) -> Tensor:
    """Each expert's sum over its sorted rows, which is the gradient of a bias."""
    experts, width = len(order.bounds) // 2, x.shape[1]
    y = x.new_empty((experts, width))
    launch = _launch(sum_expert_rows, width)
    across = cdiv(width, launch.settings["BLOCK_COLS"])
    launch(experts * across, (x, shares, y, order.slots, order.bounds))
    return y


def gather(x: Tensor, order: Order) -> Tensor:
    """Tokens as sorted rows, with zeros for padding."""
    y = x.new_empty((len(order.slots), x.shape[1]))
    launch = _launch(gather_rows, x.shape[1], EXPERTS=len(order.bounds) // 2, TOP_K=order.top_k)
    _over_rows(launch, order, x, y)
    return y


def through_gate(
    dhidden: Tensor,
    saved: Tensor,
    shares: Tensor,
    dy: Tensor,
    down_bias: Optional[Tensor],
    order: Order,
    gate: Gate,
    wanted: tuple[bool, bool, bool],
) -> tuple[Any, Any, Any]:
    """Those `wanted` of: the gradient of `saved`, `share * hidden`, and the shares' gradient."""
    dsaved = saved.new_empty((len(dhidden), saved.shape[1])) if wanted[0] else None
    hidden = torch.empty_like(dhidden) if wanted[1] else None
    dshares = torch.zeros_like(shares) if wanted[2] else None  # an absent slot has no row
    sizes = {"EXPERTS": len(order.bounds) // 2, "OUTER": dy.shape[1], "TOP_K": order.top_k}
    launch = _launch(gate_backward, dhidden.shape[1], gate, **sizes)
    _over_rows(launch, order, dhidden, saved, shares, dy, down_bias, dsaved, hidden, dshares)
    return dsaved, hidden, dshares


def _over_rows(launch: Launch, order: Order, *tensors: Optional[Tensor]) -> None:
    programs = len(order.slots) // launch.settings["BLOCK_ROWS"]
    launch(programs, (*tensors, order.slots, order.owners, order.bounds), order.block)


@functools.cache
def _launch(kernel: Any, width: int, gate: Optional[Gate] = None, **sizes: int) -> Launch:
    tile = tuning.moving_settings(kernel.fn.__name__, width)
    return Launch(kernel, WIDTH=width, **sizes, **tile, **(constants(gate) if gate else {}))
