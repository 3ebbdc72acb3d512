"""Launching the kernels for packed weights. Tensors are contiguous."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support.launch import Launch, cdiv
from .._support.projection import Packing
from ..mlp.low_rank import ranks_of
from ..mlp.projection_kernel import Plan, in_tiles, plan_for
from ..mlp.reference import Steps
from . import tuning
from .matmul_kernels import packed_row, packed_rows, unpack_weights


def multiply(x: Tensor, layers: Sequence[Any], steps: Steps, low: Any) -> Optional[Tensor]:
    """As `in_one_launch`, for layers of one format. None if unpacking them is faster."""
    activation, gated, scale, eps, offset, residual, gain = steps
    *leading, k = x.shape
    rows, sizes = x.numel() // k, tuple([layer.outputs() for layer in layers])
    if rows > 1 and not tuning.streams(rows, sum(sizes), x):
        return None
    variant = sizes, () if low is None else ranks_of(layers), k, activation, gated, gain, offset
    launch, programs, outputs = _plan(layers[0].packing.format, rows, *variant, x.get_device())
    y = x.new_empty(*leading, outputs) if residual is None else torch.empty_like(residual)
    weights = tuple([layer.packing.tensors for layer in layers])
    biases = None if layers[0].bias is None else tuple([layer.bias for layer in layers])
    factors = None if low is None else tuple([layer.lora.b for layer in layers if layer.lora])
    if rows == 1:
        launch(programs, (x, scale, residual, y, weights, biases, low, factors), eps)
    else:
        launch(programs, (x, residual, y, weights, biases, low, factors), rows)
    return y


def unpack(packings: Sequence[Packing], like: Tensor) -> Tensor:
    """The weights one above the other, (outputs, inputs), in the dtype of `like`."""
    sizes, k = tuple([packing.shape()[0] for packing in packings]), packings[0].shape()[1]
    launch, programs = _unpacking(packings[0].format, sizes, k, like.get_device())
    weight = like.new_empty(sum(sizes), k)
    launch(programs, (weight, tuple([packing.tensors for packing in packings])))
    return weight


def _constants(format: Any, k: int, device: int, tile: dict[str, Any]) -> dict[str, Any]:
    return format.constants(k, tile.pop("SPAN"), device) | tile


@functools.lru_cache(maxsize=4096)
def _plan(
    format: Any,
    rows: int,
    sizes: tuple[int, ...],
    ranks: tuple[int, ...],
    k: int,
    activation: Optional[str],
    gated: bool,
    gain: float,
    offset: float,
    device: int,
) -> Plan:
    n, steps = sum(sizes), {"ACTIVATION": activation, "GAIN": gain}
    kind = tuning.Kind(format.per_byte, math.gcd(format.group, 128), bool(format.table))
    if rows == 1:
        tile = _constants(format, k, device, tuning.row_settings(kind, n, k))
        return plan_for(packed_row, sizes, ranks, gated, OFFSET=offset, **steps, **tile)
    tile = _constants(format, k, device, tuning.rows_settings(kind, rows, n, k, gated, device))
    launch, across, outputs = plan_for(packed_rows, sizes, ranks, gated, **steps, **tile)
    return Plan(launch, across * cdiv(rows, tile["BLOCK_M"]), outputs)


@functools.cache
def _unpacking(format: Any, sizes: tuple[int, ...], k: int, device: int) -> tuple[Launch, int]:
    tile = _constants(format, k, device, tuning.unpack_settings(format))
    layers = in_tiles(sizes, tile["BLOCK_N"])
    across = cdiv(k, tile["SPANS"] * tile["PACKED"].SPAN)
    return Launch(unpack_weights, LAYERS=layers, **tile), across * layers.tiles
