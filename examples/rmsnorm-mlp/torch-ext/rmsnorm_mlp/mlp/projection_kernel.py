"""Choosing and launching the matmul kernels. Tensors are contiguous.

One row is a matrix-vector product, limited by reading the weights. More rows use the tensor
cores, with the activation applied before the store, or go to cuBLAS: `tuning.py` decides which.
"""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .._support.launch import Launch, are_aligned, cached_launch, cdiv, processor_count
from .._support.projection import ABSENT, Projection, flatten, stacked
from .._support.runtime import is_dispatch_observed
from . import activation_kernel, tuning
from .low_rank import factors_of, panels_of, ranks_of
from .matmul_kernels import SideBySide, project_few, project_many, project_row, project_tiles
from .reference import MOST_LAYERS, Steps

Layers = Sequence[Projection]


class Plan(NamedTuple):
    launch: Launch
    programs: int
    outputs: int


def forward(x: Tensor, layers: Layers, steps: Steps, prefer_triton: bool = False) -> Tensor:
    """From (..., inputs) to (..., outputs), with the layers' outputs side by side.

    `prefer_triton` is for a launch that is replayed, which takes less host time than cuBLAS.
    """
    activation, gated, _, _, _, residual, gain = steps
    k = x.shape[-1]
    rows, packing = x.numel() // k, layers[0].packing
    if packing and (y := packing.format.multiply(x, layers, steps, None)) is not None:
        return y
    if rows > 1 and gated and x.element_size() == 2:
        n = sum(_sizes(layers)) // 2
        if tuning.fills_the_card(rows, n, k, x.get_device()):
            # TMA's launch can't be replayed, and with the unpacking the host would fall behind.
            if packing and (results := in_one_launch(x, layers, steps)):
                return results[0]
            return _persistent(x, _unpacked(x, layers), activation, n)
    # `project_tiles` gains where cuBLAS would take several calls.
    takes_calls = residual is not None or activation is not None or len(layers) > 1
    wants_tiles = rows < tuning.MANY_ROWS if gated else takes_calls or prefer_triton
    if (rows <= tuning.FEW_ROWS or wants_tiles) and (results := in_one_launch(x, layers, steps)):
        return results[0]
    if residual is not None:
        return _added(x, layers[0], residual, gain)
    return _from_cublas(x, layers, activation, gated)


def forward_keeping(
    x: Tensor, layers: Layers, activation: str, gated: bool
) -> tuple[Tensor, Optional[Tensor]]:
    """For training: the result, and the layers' outputs side by side before the activation."""
    if results := in_one_launch(x, layers, Steps(activation, gated), keeps_wide=True):
        return results
    wide = side_by_side(x, layers)
    return activation_kernel.forward(wide, None, activation, gated), wide


def in_one_launch(
    x: Tensor, layers: Layers, steps: Steps, low: Optional[Tensor] = None, keeps_wide: bool = False
) -> Optional[tuple[Tensor, Optional[Tensor]]]:
    """The result, and if `keeps_wide` the outputs before the activation. None if no kernel fits.

    If a layer has a LoRA, `low` is what its A gives: see `low_rank.py`.
    """
    packing = None if keeps_wide else layers[0].packing
    if packing and (y := packing.format.multiply(x, layers, steps, low)) is not None:
        return y, None
    activation, gated, scale, eps, offset, residual, gain = steps
    *leading, k = x.shape
    rows, sizes = x.numel() // k, _sizes(layers)
    variant = sizes, () if low is None else ranks_of(layers), k, activation, gated, gain
    if rows == 1:
        plan: Any = _row_plan(*variant, offset)
    else:
        plan = rows and x.element_size() == 2 and _rows_plan(rows, *variant, x.get_device())
    if not plan:
        return None
    launch, programs, outputs = plan
    is_tiled = launch.kernel is project_tiles
    if keeps_wide and not is_tiled:
        return None
    layers = _unpacked(x, layers)
    if is_tiled and gated and not are_aligned([layer.weight for layer in layers]):
        return None

    y = x.new_empty(*leading, outputs) if residual is None else torch.empty_like(residual)
    wide = x.new_empty(*leading, sum(sizes)) if keeps_wide else None
    weights = *flatten([*layers, *[ABSENT] * (MOST_LAYERS - len(layers))]), low, *factors_of(layers)
    if rows == 1:
        launch(programs, (x, scale, residual, y, *weights), eps)
    else:
        results = (y,) if launch.kernel is project_few else (y, wide)
        launch(programs, (x, residual, *results, *weights), rows)
    return y, wide


def _sizes(layers: Layers) -> tuple[int, ...]:
    return tuple([layer.outputs() for layer in layers])


def _unpacked(x: Tensor, layers: Layers) -> Layers:
    if layers[0].packing is None:
        return layers
    whole = stacked(layers, x)
    weights = whole.split_with_sizes(_sizes(layers)) if len(layers) > 1 else [whole]
    return [Projection(weight, layer.bias, layer.lora) for weight, layer in zip(weights, layers)]


def _added(x: Tensor, layer: Projection, residual: Tensor, gain: float) -> Tensor:
    """`residual + gain * layer(x)`. cuBLAS's epilogue can add the bias or the residual."""
    if layer.bias is not None or residual.dtype != x.dtype or is_dispatch_observed():
        return torch.add(residual, layer.linear(x), alpha=gain)
    n, k = (weight := layer.dense(x)).shape
    y = torch.empty_like(residual)
    torch.addmm(residual.view(-1, n), x.view(-1, k), weight.T, alpha=gain, out=y.view(-1, n))
    return y


def side_by_side(x: Tensor, layers: Layers) -> Tensor:
    """The layers' outputs in one tensor, from cuBLAS."""
    if len(layers) == 1:
        return layers[0].linear(x)
    k, sizes = x.shape[-1], _sizes(layers)
    if tuning.wants_one_matmul(x.numel() // k, sum(sizes) * k, layers):
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return Projection(stacked(layers, x), bias).linear(x)
    if is_dispatch_observed():
        return torch.cat([layer.linear(x) for layer in layers], -1)
    flat, y = x.view(-1, k), x.new_empty(*x.shape[:-1], sum(sizes))
    for layer, columns in zip(layers, y.view(-1, sum(sizes)).split_with_sizes(sizes, 1)):
        if layer.bias is None:
            torch.mm(flat, layer.dense(x).T, out=columns)
        else:
            torch.addmm(layer.bias, flat, layer.dense(x).T, out=columns)
    return y


def _from_cublas(x: Tensor, layers: Layers, activation: Optional[str], gated: bool) -> Tensor:
    k = x.shape[-1]
    is_merged = gated and len(layers) == 1
    if is_merged and x.element_size() == 2 and tuning.wants_halves(x.numel() // k, k):
        weight, bias = layers[0].dense(x), layers[0].bias
        biases = (None, None) if bias is None else bias.chunk(2)
        layers = [*map(Projection, weight.chunk(2), biases)]
    if activation is not None and gated and len(layers) == 2:
        gate, up = layers
        return activation_kernel.forward(gate.linear(x), up.linear(x), activation, False)
    y = side_by_side(x, layers)
    return y if activation is None else activation_kernel.forward(y, None, activation, gated)


def _persistent(x: Tensor, layers: Layers, activation: Optional[str], n: int) -> Tensor:
    """One TMA descriptor spans gate and up, wherever they lie. With two, it takes 30% longer."""
    apart = _apart(layers)
    is_aligned = are_aligned([x, *(layer.weight for layer in layers)])
    if not (is_aligned and 0 < abs(apart) < 2**39):  # the limit on a descriptor's stride
        return _from_cublas(x, layers, activation, True)
    gate, up = [*layers, ABSENT][:2]
    k = x.shape[-1]
    rows = x.numel() // k
    block, block_k = tuning.MANY["BLOCK"], tuning.MANY["BLOCK_K"]
    y = x.new_empty(*x.shape[:-1], n)
    lower = up.weight if apart < 0 else gate.weight
    weight_tiles = TensorDescriptor(lower, [2, n, k], [abs(apart), k, 1], [2, block, block_k])
    x_tiles = TensorDescriptor(x, [rows, k], [k, 1], [block, block_k])
    y_tiles = TensorDescriptor(y, [rows, n], [n, 1], [block, block])
    launch = cached_launch(
        project_many, N=n, K=k, ACTIVATION=activation, UP_FIRST=apart < 0, **tuning.MANY
    )
    tiles = x_tiles, weight_tiles, gate.bias, up.bias, y_tiles
    launch(processor_count(x.get_device()), tiles, rows)
    return y


def _apart(layers: Layers) -> int:
    """The elements, of two bytes each, from the start of the gate's weight to that of up's."""
    if len(layers) == 1:
        return layers[0].weight.numel() // 2
    gate, up = layers
    return (up.weight.data_ptr() - gate.weight.data_ptr()) // 2


def plan_for(
    kernel: Any, sizes: tuple[int, ...], ranks: tuple[int, ...], gated: bool, **settings: Any
) -> Plan:
    settings["PANELS"] = panels_of(sizes, ranks) if ranks else None
    sizes = (sum(sizes) // 2,) if gated else sizes
    layers, n = in_tiles(sizes, settings["BLOCK_N"]), sum(sizes)
    return Plan(cached_launch(kernel, N=n, LAYERS=layers, GATED=gated, **settings), layers.tiles, n)


def in_tiles(sizes: tuple[int, ...], block: int) -> SideBySide:
    *starts, _ = accumulate(sizes, initial=0)
    *first_tiles, tiles = accumulate((cdiv(size, block) for size in sizes), initial=0)
    return SideBySide(sizes, tuple(starts), tuple(first_tiles), tiles)


@functools.cache
def _row_plan(
    sizes: tuple[int, ...],
    ranks: tuple[int, ...],
    k: int,
    activation: Optional[str],
    gated: bool,
    gain: float,
    offset: float,
) -> Plan:
    variant = {"K": k, "ACTIVATION": activation, "GAIN": gain, "OFFSET": offset}
    tile = tuning.row_settings(sum(sizes), k, gated)
    return plan_for(project_row, sizes, ranks, gated, **variant, **tile)


@functools.lru_cache(maxsize=4096)
def _rows_plan(
    rows: int,
    sizes: tuple[int, ...],
    ranks: tuple[int, ...],
    k: int,
    activation: Optional[str],
    gated: bool,
    gain: float,
    device: int,
) -> Optional[Plan]:
    n, variant = sum(sizes) // (1 + gated), {"K": k, "ACTIVATION": activation, "GAIN": gain}
    tile = tuning.rows_settings(rows, n, k, gated, device)
    if tile is None:
        return None
    if "SPLIT" in tile:
        return plan_for(project_few, sizes, ranks, gated, **variant, **tile)
    launch, across, outputs = plan_for(project_tiles, sizes, ranks, gated, **variant, **tile)
    return Plan(launch, across * cdiv(rows, tile["BLOCK_M"]), outputs)
