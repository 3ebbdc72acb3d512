"""A few tokens: each slot streams its own expert's weights, and nothing is sorted."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv, take_turn
from .._support.projection import Projection
from . import tuning
from .gate_kernel import columns, strided, within
from .gates import Gate, constants
from .sort_kernel import chosen


@triton.jit(do_not_specialize=["slots"])
def stream_up(
    x_ptr: tl.tensor,
    index_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    slots: int,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    GATE: tl.constexpr,
    SETTINGS: tl.constexpr,
    PAIRING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Neighbouring programs take different slots, so an expert chosen twice is found in L2."""
    take_turn(OVERLAP)
    K: tl.constexpr = SHAPE[2]
    INNER: tl.constexpr = SHAPE[1] if PAIRING is None else SHAPE[1] // 2
    TO_UP: tl.constexpr = INNER if PAIRING == "halves" else 1
    slot = tl.program_id(0) % slots
    expert, here = chosen(index_ptr, slot, slots, SHAPE[0])
    if here:
        n, exists = columns(tl.program_id(0) // slots, INNER, None, BLOCK_N)
        gate_row = 2 * n if PAIRING == "interleaved" else n
        rows = (
            weight_ptr
            + expert.to(tl.int64) * STRIDES[0]
            + strided(gate_row, SHAPE[1], STRIDES[1])[:, None]
        )
        gates = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        ups = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)[None, :]
            mask = exists[:, None] & within(k, K, BLOCK_K)
            gate_weight = tl.load(rows + k, mask, other=0.0)
            if PAIRING is not None:
                up_weight = tl.load(rows + TO_UP * STRIDES[1] + k, mask, other=0.0)
            x = tl.load(x_ptr + slot // TOP_K * K + k, within(k, K, BLOCK_K), other=0.0)
            gates += x.to(tl.float32) * gate_weight.to(tl.float32)
            if PAIRING is not None:
                ups += x.to(tl.float32) * up_weight.to(tl.float32)
        gate, up = tl.sum(gates, 1), tl.sum(ups, 1)
        if bias_ptr is not None:
            biases = bias_ptr + expert * SHAPE[1] + gate_row
            gate += tl.load(biases, exists, other=0.0).to(tl.float32)
            if PAIRING is not None:
                up += tl.load(biases + TO_UP, exists, other=0.0).to(tl.float32)
        hidden, _, _ = GATE(gate, up, SETTINGS)
        tl.store(hidden_ptr + slot * INNER + n, hidden, mask=exists)


@triton.jit(do_not_specialize=["tokens"])
def stream_down(
    hidden_ptr: tl.tensor,
    index_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: int,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes all of a token's slots, so their weighted sum needs no launch of its own."""
    take_turn(OVERLAP)
    N: tl.constexpr = SHAPE[1]
    K: tl.constexpr = SHAPE[2]
    token = tl.program_id(0) % tokens
    n, exists = columns(tl.program_id(0) // tokens, N, None, BLOCK_N)
    slot = token * TOP_K + tl.arange(0, CHOICES)[None, :, None]
    expert, here = chosen(index_ptr, slot, (token + 1) * TOP_K, SHAPE[0])
    share = tl.load(shares_ptr + slot, mask=here, other=0.0).to(tl.float32)
    wanted = exists[:, None, None] & here
    rows = weight_ptr + expert.to(tl.int64) * STRIDES[0] + strided(n, N, STRIDES[1])[:, None, None]
    products = tl.zeros((BLOCK_N, CHOICES, BLOCK_K), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, None, :]
        weight = tl.load(rows + k, wanted & within(k, K, BLOCK_K), other=0.0)
        hidden = tl.load(hidden_ptr + slot * K + k, here & within(k, K, BLOCK_K), other=0.0)
        products += hidden.to(tl.float32) * weight.to(tl.float32)
    each = tl.sum(products, 2, keep_dims=True)
    if bias_ptr is not None:
        each += tl.load(bias_ptr + expert * N + n[:, None, None], wanted, other=0.0).to(tl.float32)
    tl.store(y_ptr + token * N + n, tl.sum(tl.sum(each * share, 2), 1), mask=exists)


def forward(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
) -> Tensor:
    """The weights' rows are contiguous."""
    (tokens, top_k), (_, outer, inner) = index.shape, down.weight.shape
    hidden, y = x.new_empty((tokens * top_k, inner)), x.new_empty((tokens, outer))
    first = _up_launch(tokens, up.weight.shape, up.weight.stride(), top_k, gate)
    second = _down_launch(tokens, down.weight.shape, down.weight.stride(), top_k)
    programs = len(hidden) * cdiv(inner, first.settings["BLOCK_N"])
    first(programs, (x, index, up.weight, up.bias, hidden), len(hidden))
    programs = tokens * cdiv(outer, second.settings["BLOCK_N"])
    second(programs, (hidden, index, shares, down.weight, down.bias, y), tokens)
    return y


@functools.cache
def _up_launch(
    tokens: int, shape: tuple[int, ...], strides: tuple[int, ...], top_k: int, gate: Gate
) -> Launch:
    sizes = {"SHAPE": tuple(shape), "STRIDES": strides, "TOP_K": top_k}
    tile = tuning.stream_up_settings(tokens * top_k * shape[1], shape[2])
    return cached_launch(stream_up, **sizes, **constants(gate), **tile)


@functools.cache
def _down_launch(
    tokens: int, shape: tuple[int, ...], strides: tuple[int, ...], top_k: int
) -> Launch:
    choices = triton.next_power_of_2(top_k)
    sizes = {"SHAPE": tuple(shape), "STRIDES": strides, "TOP_K": top_k, "CHOICES": choices}
    tile = tuning.stream_down_settings(tokens * top_k * shape[1], shape[2], choices)
    return cached_launch(stream_down, **sizes, **tile)
