"""A few tokens through packed experts: as in `experts/stream_kernel.py`, nothing is sorted."""

import functools
from typing import Any, Optional

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from ..experts.gates import Gate, constants
from ..experts.sort_kernel import chosen
from . import tuning
from .tile_kernel import load_inputs, load_spans


@triton.jit(do_not_specialize=["items"])
def packed_slots(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weights: tl.tuple,
    items: int,
    SHAPE: tl.constexpr,
    TOP_K: tl.constexpr,
    GATE: tl.constexpr,
    SETTINGS: tl.constexpr,
    PAIRING: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPANS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With a `GATE` this is `up`, and an item is a slot. For `down` it is a token's slots."""
    N: tl.constexpr = SHAPE[1] if PAIRING is None else SHAPE[1] // 2
    ROW: tl.constexpr = PACKED.K // PACKED.SPAN
    CHOICES: tl.constexpr = TOP_K if GATE is None else 1
    BLOCKS: tl.constexpr = SHAPE[1] // PACKED.ROWS * ((PACKED.K + PACKED.GROUP - 1) // PACKED.GROUP)
    take_turn(OVERLAP)
    item, corner = tl.program_id(0) % items, tl.program_id(0) // items * BLOCK_N
    y = tl.zeros((BLOCK_N, SPANS), tl.float32)
    up = tl.zeros_like(y)
    for choice in tl.static_range(CHOICES):
        slot = item * CHOICES + choice
        expert, here = chosen(index_ptr, slot, items * CHOICES, SHAPE[0])
        expert = tl.where(here, expert, 0).to(tl.int64)
        weight = weights[0] + expert * (SHAPE[1] * PACKED.K), weights[1] + expert * BLOCKS
        share = 1.0 if GATE is not None else tl.load(shares_ptr + slot, here, other=0.0)
        inputs = x_ptr + slot // (TOP_K // CHOICES) * PACKED.K
        for first in range(0, ROW, SPANS):
            values, scales = load_spans(
                weight, corner, N, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
            )
            if PAIRING is not None:
                up_values, up_scales = load_spans(
                    weight, N + corner, 2 * N, first, BLOCK_N, SPANS, PACKED, VALUES, SCALES
                )
            x = load_inputs(inputs, first, SPANS, PACKED)
            y += tl.sum(values * x, 2) * (scales * share)
            if PAIRING is not None:
                up += tl.sum(up_values * x, 2) * up_scales
    y = tl.sum(y, 1)
    if GATE is not None:
        y, _, _ = GATE(y, tl.sum(up, 1), SETTINGS)
    n = corner + tl.arange(0, BLOCK_N)
    tl.store(y_ptr + item * N + n, y, mask=n < N)


def forward(x: Tensor, index: Tensor, shares: Tensor, up: Any, down: Any, gate: Gate) -> Tensor:
    for layer, step, items in ((up, gate, index.numel()), (down, None, len(index))):
        shape, format = layer.packing.shape(), layer.packing.format
        launch = _launch(format, shape, index.shape[1], step, x.get_device())
        y = x.new_empty(items, shape[1] // (2 if step and step.pairing else 1))
        programs = items * cdiv(y.shape[1], launch.settings["BLOCK_N"])
        launch(programs, (x, index, shares, y, layer.packing.tensors), items)
        x = y
    return x


@functools.cache
def _launch(
    format: Any, shape: tuple[int, ...], top_k: int, gate: Optional[Gate], device: int
) -> Launch:
    tile = tuning.slot_settings(shape[2], gate is not None)
    steps = constants(gate) if gate else dict.fromkeys(["GATE", "SETTINGS", "PAIRING"])
    unpacking = format.constants(shape[2], tile.pop("SPAN"), device)
    return Launch(packed_slots, SHAPE=shape, TOP_K=top_k, **steps, **unpacking, **tile)
