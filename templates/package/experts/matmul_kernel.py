"""Grouped matmuls over rows that are sorted by expert.

An operand is a pointer, or on Hopper a descriptor whose tiles the copy engine moves.
"""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .._support.launch import Launch, Operand, cached_launch, cdiv, take_turn
from .._support.projection import Projection
from . import tuning
from .gate_kernel import columns, strided, unpair, within
from .gates import Gate, constants
from .sort_kernel import Order


@triton.jit
def in_bands(
    tile: tl.tensor, down: tl.tensor, across: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. Tiles go in bands of rows, so that what they share stays in L2."""
    band, place = tile // (BAND * across), tile % (BAND * across)
    height = tl.minimum(down - BAND * band, BAND)
    return BAND * band + place % height, place // height


@triton.jit
def multiply_rows(
    x: tl.tensor,
    weight: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    owners_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
    GATHER: tl.constexpr,
    GATE: tl.constexpr,
    SETTINGS: tl.constexpr,
    PAIRING: tl.constexpr,
    X_TILES: tl.constexpr,
    WEIGHT_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`y = GATE(x @ weight[expert].T + bias[expert])`, with the gate's input saved slot by slot.

    With `GATHER`, the number of slots a token, `x` has a row for each token and isn't sorted.
    """
    take_turn(OVERLAP)
    N: tl.constexpr = SHAPE[1]
    K: tl.constexpr = SHAPE[2]
    PARTS: tl.constexpr = 1 if PAIRING is None else 2
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    down = tl.load(bounds_ptr + 2 * SHAPE[0]) // BLOCK_M
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=X_TILES):
        m, n = in_bands(tile, down, ACROSS, BAND)
        expert = tl.load(owners_ptr + m)
        row = m * BLOCK_M + tl.arange(0, BLOCK_M)
        filled = row < tl.load(bounds_ptr + 2 * expert + 1)
        column, exists = columns(n, N, PAIRING, BLOCK_N)
        source = row
        if GATHER:
            source = tl.load(slots_ptr + row, mask=filled, other=0) // GATHER

        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            if X_TILES:
                left = x.load([m * BLOCK_M, first])
            else:
                inputs = x + source[:, None].to(tl.int64) * K + k[None, :]
                left = tl.load(inputs, filled[:, None] & within(k, K, BLOCK_K)[None, :], other=0.0)
            if not WEIGHT_TILES:
                matrix = weight + expert.to(tl.int64) * STRIDES[0]
                weights = matrix + (
                    strided(column, N, STRIDES[1])[None, :] + strided(k, K, STRIDES[2])[:, None]
                )
                right = tl.load(
                    weights, exists[None, :] & within(k, K, BLOCK_K)[:, None], other=0.0
                )
            elif STRIDES[2] != 1:
                right = weight.load([expert, first, n * BLOCK_N]).reshape(BLOCK_K, BLOCK_N)
            elif PAIRING == "halves":
                right = weight.load([2 * expert, n * (BLOCK_N // 2), first])
                right = right.reshape(BLOCK_N, BLOCK_K).T
            else:
                right = weight.load([expert, n * BLOCK_N, first]).reshape(BLOCK_N, BLOCK_K).T
            if scales_ptr is not None:  # FP8. A step's inputs share a scale
                scales = SCALES((weight, scales_ptr), expert * N + column, first, 0, exists, PACKED)
                right = (VALUES(right, None, PACKED) * scales[None, :]).to(left.dtype)
            total = tl.dot(left, right, total, input_precision=PRECISION)

        if bias_ptr is not None:
            total += tl.load(bias_ptr + expert * N + column, exists, other=0.0).to(tl.float32)[
                None, :
            ]
        if saved_ptr is not None:
            slot = tl.load(slots_ptr + row, mask=filled, other=0).to(tl.int64)
            saved = saved_ptr + slot[:, None] * N + column[None, :]
            tl.store(saved, total, mask=filled[:, None] & exists[None, :])
        result = total
        if GATE is not None:
            gate, up = unpair(total, PAIRING)
            result, _, _ = GATE(gate, up, SETTINGS)
        target, wanted = columns(n, N // PARTS, None, BLOCK_N // PARTS)
        outputs = y_ptr + row[:, None].to(tl.int64) * (N // PARTS) + target[None, :]
        tl.store(outputs, result, mask=filled[:, None] & wanted[None, :])


@triton.jit
def sum_outer_products(
    a: tl.tensor,
    b: tl.tensor,
    y: tl.tensor,
    bounds_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`y[expert] = a[its rows].T @ b[its rows]`. Descriptors read the padding, which must be 0."""
    DOWN: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    EACH: tl.constexpr = DOWN * ACROSS
    for tile in range(tl.program_id(0), EXPERTS * EACH, tl.num_programs(0)):
        expert = tile // EACH
        m, n = in_bands(tile % EACH, DOWN, ACROSS, BAND)
        i, i_exists = columns(m, M, None, BLOCK_M)
        j, j_exists = columns(n, N, None, BLOCK_N)
        start, end = tl.load(bounds_ptr + 2 * expert), tl.load(bounds_ptr + 2 * expert + 1)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(end - start, BLOCK_K)):
            first = start + step * BLOCK_K
            if TILES:
                left, right = a.load([first, m * BLOCK_M]), b.load([first, n * BLOCK_N])
            else:
                row = (first + tl.arange(0, BLOCK_K)[:, None]).to(tl.int64)
                left = tl.load(a + row * M + i[None, :], (row < end) & i_exists[None, :], other=0.0)
                right = tl.load(
                    b + row * N + j[None, :], (row < end) & j_exists[None, :], other=0.0
                )
            total = tl.dot(left.T, right, total, input_precision=PRECISION)
        if TILES:
            y.store(
                [expert, m * BLOCK_M, n * BLOCK_N], total.to(y.dtype).reshape(1, BLOCK_M, BLOCK_N)
            )
        else:
            outputs = y + expert.to(tl.int64) * (M * N) + (strided(i, M, N)[:, None] + j[None, :])
            tl.store(outputs, total, mask=i_exists[:, None] & j_exists[None, :])


def multiply(
    x: Tensor,
    layer: Projection,
    order: Order,
    gate: Optional[Gate] = None,
    saved: Optional[Tensor] = None,
    *,
    gather: bool = False,
) -> Tensor:
    """From sorted rows, (rows, inputs), through their experts' weights to (rows, outputs).

    A layer in FP8 has a `packing`, and its bytes as its `weight`.
    """
    weight, bias = layer.weight, layer.bias
    rows, n, pairing = len(order.slots), layer.outputs(), gate.pairing if gate else None
    y = x.new_empty((rows, n // 2 if pairing else n))
    aligned = weight.data_ptr() % 16 == x.data_ptr() % 16 == 0
    format, (_, scales) = layer.packing or (None, (None, None))
    variant = gate, gather * order.top_k, order.block, x.dtype, x.get_device(), aligned
    launch, resident = _rows_launch(rows, weight.shape, weight.stride(), format, *variant)
    tile = launch.settings
    block_m, block_n, block_k = tile["BLOCK_M"], tile["BLOCK_N"], tile["BLOCK_K"]
    operands: list[Operand] = [x, weight, scales, bias, y, saved]
    operands += order.slots, order.owners, order.bounds
    if tile["X_TILES"]:
        operands[0] = TensorDescriptor.from_tensor(x, [block_m, block_k])
    if tile["WEIGHT_TILES"]:
        operands[1] = _weight_tiles(weight, pairing, block_n, block_k)
    tiles = len(order.owners) * cdiv(n, block_n)
    launch(min(tiles, resident or tiles), operands)
    return y


def outer_products(a: Tensor, b: Tensor, order: Order) -> Tensor:
    """For each expert, `a.T @ b` over its rows."""
    experts, (rows, m), n = len(order.bounds) // 2, a.shape, b.shape[1]
    y = a.new_empty((experts, m, n))
    launch, resident = _outer_launch(rows, experts, m, n, order.block, a.dtype, a.get_device())
    block_m, block_n, block_k = (launch.settings[f"BLOCK_{axis}"] for axis in "MNK")
    operands: list[Operand] = [a, b, y]
    if launch.settings["TILES"]:
        blocks = [block_k, block_m], [block_k, block_n], [1, block_m, block_n]
        operands = [TensorDescriptor.from_tensor(*pair) for pair in zip((a, b, y), blocks)]
    tiles = experts * cdiv(m, block_m) * cdiv(n, block_n)
    launch(min(tiles, resident or tiles), (*operands, order.bounds))
    return y


def _weight_tiles(weight: Tensor, pairing: Optional[str], block_n: int, block_k: int) -> Operand:
    experts, n, k = weight.shape
    if weight.stride(2) != 1:
        return TensorDescriptor(weight, [experts, k, n], [n * k, n, 1], [1, block_k, block_n])
    parts = 2 if pairing == "halves" else 1
    shape, block = [parts * experts, n // parts, k], [parts, block_n // parts, block_k]
    return TensorDescriptor(weight, shape, [n // parts * k, k, 1], block)


@functools.lru_cache(maxsize=4096)
def _rows_launch(
    rows: int,
    shape: tuple[int, int, int],
    strides: tuple[int, int, int],
    format: Any,
    gate: Optional[Gate],
    gather: int,
    block: int,
    dtype: torch.dtype,
    device: int,
    aligned: bool,
) -> tuple[Launch, Optional[int]]:
    _, n, k = shape
    pairing = gate.pairing if gate else None
    dense = strides == (n * k, k, 1) or (strides == (n * k, 1, n) and pairing != "halves")
    describable = aligned and dense and n % 8 == k % 8 == 0  # rows start on 16 bytes
    matmul = tuning.Matmul(n, k, block, bool(gather), describable, dtype)
    unpacking = dict.fromkeys(["PACKED", "VALUES", "SCALES"])
    if format is None:
        tile = dict(tuning.rows_settings(rows, matmul, device))
    else:
        tile = dict(tuning.fp8_rows_settings(rows, matmul, format.group, device))
        unpacking = format.constants(k, 1, device)
    resident = tile.pop("resident", None)
    steps = constants(gate) if gate else {"GATE": None, "SETTINGS": None, "PAIRING": None}
    layout = {"SHAPE": tuple(shape), "STRIDES": strides, "GATHER": gather, "BLOCK_M": block}
    return cached_launch(multiply_rows, **layout, **unpacking, **steps, **tile), resident


@functools.lru_cache(maxsize=4096)
def _outer_launch(
    rows: int, experts: int, m: int, n: int, block: int, dtype: torch.dtype, device: int
) -> tuple[Launch, Optional[int]]:
    tile = dict(tuning.outer_settings(rows, block, m, n, dtype, device))
    resident = tile.pop("resident", None)
    return cached_launch(sum_outer_products, EXPERTS=experts, M=m, N=n, **tile), resident
