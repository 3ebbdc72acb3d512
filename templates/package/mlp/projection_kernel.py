"""`activation(x @ gate.T) * (x @ up.T)` in Triton. Inputs are contiguous.

One row is a matrix-vector product, limited by reading the weights. A few rows, or many, use
the tensor cores, with the activation applied before the store. Other sizes go to cuBLAS:
`tuning.py` decides which.
"""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from .._support.launch import Launch, are_aligned, cdiv, processor_count
from . import activation_kernel, tuning
from .matmul_kernels import project_few, project_many, project_row, project_tiles

Layers = Sequence[Any]  # the weight and the bias, or None, of each layer in turn
Plan = tuple[Launch, int, int]  # with the number of its programs, and the output's width
_ABSENT = (None,) * 4


def forward(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    return forward_layers(x, (weight, bias), activation, gated)


def forward_row(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    activation: Optional[str],
    gated: bool,
    scale: Optional[Tensor] = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """`forward` for one row, which goes through RMSNorm first if there is a `scale`."""
    return forward_layers(x, (weight, bias), activation, gated, None, 1.0, scale, eps, offset)


def forward_layers(
    x: Tensor,
    layers: Layers,
    activation: Optional[str],
    gated: bool,
    residual: Optional[Tensor] = None,
    gain: float = 1.0,
    scale: Optional[Tensor] = None,
    eps: float = 0.0,
    offset: float = 0.0,
    on_tape: bool = False,
) -> Tensor:
    """With a `residual`, this gives `residual + gain * y`. A `scale` is for one row only.

    All of `layers` have a bias, or none has.
    """
    *leading, k = x.shape
    rows = x.numel() // k
    sizes = tuple([weight.shape[0] for weight in layers[::2]])
    if rows == 1:
        launch, programs, width = row_plan(sizes, k, activation, gated, gain, offset)
        y = x.new_empty(*leading, width)
        launch(programs, (x, scale, residual, y, *layers, *_ABSENT)[:10], eps)
        return y
    plan = None
    # `project_tiles` only gains where it is replayed or cuBLAS takes several calls, and it loses
    # to `project_many`.
    if rows <= 16 or residual is not None or ((on_tape or len(sizes) > 1) and not gated):
        plan = _rows_plan(rows, sizes, k, x.element_size(), activation, gated, gain, x.get_device())
    if plan is None:
        if residual is not None:
            return added(x, layers[0], layers[1], residual, gain)
        return _forward_rows(x, layers, activation, gated)
    launch, programs, width = plan
    y = x.new_empty(*leading, width)
    if launch.kernel is project_few:
        launch(programs, (x, residual, y, *layers, *_ABSENT)[:9], rows)
    else:
        launch(programs, (x, residual, y, None, *layers, *_ABSENT)[:10], rows)
    return y


def forward_keeping(
    x: Tensor, layers: Layers, activation: str, gated: bool
) -> tuple[Tensor, Tensor]:
    """The result for training, and the layers' outputs side by side before the activation."""
    *leading, k = x.shape
    rows = x.numel() // k
    sizes = tuple([weight.shape[0] for weight in layers[::2]])
    plan = _rows_plan(rows, sizes, k, x.element_size(), activation, gated, 1.0, x.get_device())
    if plan is None or plan[0].kernel is project_few or not are_aligned(layers[::2]):
        wide = side_by_side(x, joined(x, layers))
        return activation_kernel.forward(wide, None, activation, gated), wide
    launch, programs, width = plan
    y, wide = x.new_empty(*leading, width), x.new_empty(*leading, sum(sizes))
    launch(programs, (x, None, y, wide, *layers, *_ABSENT)[:10], rows)
    return y, wide


def added(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], residual: Tensor, gain: float
) -> Tensor:
    """`residual + gain * linear(x)`. cuBLAS's epilogue can add the bias or the residual."""
    if bias is not None:
        return torch.add(residual, F.linear(x, weight, bias), alpha=gain)
    n, k = weight.shape
    y = torch.empty_like(residual)
    torch.addmm(residual.view(-1, n), x.view(-1, k), weight.T, alpha=gain, out=y.view(-1, n))
    return y


def joined(x: Tensor, layers: Layers) -> Layers:
    """The layers concatenated into one, if that is faster for `x`. Otherwise, as they are."""
    weights, biases = layers[::2], layers[1::2]
    rows, size = x.numel() // x.shape[-1], sum([weight.numel() for weight in weights])
    if not tuning.wants_one_matmul(rows, size, len(weights)):
        return layers
    return torch.cat(weights), None if biases[0] is None else torch.cat(biases)


def side_by_side(x: Tensor, layers: Layers) -> Tensor:
    """The layers' outputs in one tensor. cuBLAS writes each straight into its columns."""
    if len(layers) == 2:
        return F.linear(x, *layers)
    weights, biases = layers[::2], layers[1::2]
    sizes = [weight.shape[0] for weight in weights]
    flat, y = x.view(-1, x.shape[-1]), x.new_empty(*x.shape[:-1], sum(sizes))
    for weight, bias, out in zip(
        weights, biases, y.view(-1, sum(sizes)).split_with_sizes(sizes, 1)
    ):
        if bias is None:
            torch.mm(flat, weight.T, out=out)
        else:
            torch.addmm(bias, flat, weight.T, out=out)
    return y


def _forward_rows(x: Tensor, layers: Layers, activation: Optional[str], gated: bool) -> Tensor:
    weight, bias = layers[:2]
    if len(layers) == 2 and activation is None and not gated:
        return F.linear(x, weight, bias)
    k, apart = x.shape[-1], len(layers) == 4
    rows = x.numel() // k
    if gated and x.element_size() == 2:
        n = weight.shape[0] // (2 - apart)
        if tuning.fills_the_card(rows, n, k, x.get_device()) and _fit_descriptors(x, layers):
            return _forward_many(x, layers, activation, n)
        if not apart and activation is not None and tuning.wants_halves(rows, k):
            biases = (None, None) if bias is None else bias.chunk(2)
            layers, apart = [t for half in zip(weight.chunk(2), biases) for t in half], True
    if gated and apart and activation is not None:
        gate, up = F.linear(x, *layers[:2]), F.linear(x, *layers[2:])
        return activation_kernel.forward(gate, up, activation, False)
    y = side_by_side(x, joined(x, layers))
    return y if activation is None else activation_kernel.forward(y, None, activation, gated)


def _forward_many(x: Tensor, layers: Layers, activation: Optional[str], n: int) -> Tensor:
    """One descriptor spans gate and up, wherever they lie. With two, it takes 30% longer."""
    gate, bias, up, up_bias = (*layers, *_ABSENT)[:4]
    k = x.shape[-1]
    rows = x.numel() // k
    block, block_k = tuning.MANY["BLOCK"], tuning.MANY["BLOCK_K"]
    y = x.new_empty(*x.shape[:-1], n)
    apart = _apart(layers)
    lower = up if apart < 0 else gate
    weight_tiles = TensorDescriptor(lower, [2, n, k], [abs(apart), k, 1], [2, block, block_k])
    x_tiles = TensorDescriptor(x, [rows, k], [k, 1], [block, block_k])
    y_tiles = TensorDescriptor(y, [rows, n], [n, 1], [block, block])
    tiles = x_tiles, weight_tiles, bias, up_bias, y_tiles
    _many_launch(n, k, activation, apart < 0)(processor_count(x.get_device()), tiles, rows)
    return y


def _apart(layers: Layers) -> int:
    """The elements, of two bytes each, from the start of the gate's weight to that of up's."""
    if len(layers) == 2:
        return layers[0].numel() // 2
    return (layers[2].data_ptr() - layers[0].data_ptr()) // 2


def _fit_descriptors(x: Tensor, layers: Layers) -> bool:
    """Whether these are aligned, and the weights near enough for a descriptor's stride."""
    gap = abs(2 * _apart(layers))
    return 0 < gap < 2**40 and (x.data_ptr() | layers[0].data_ptr() | gap) % 16 == 0


def _plan(kernel: Any, sizes: tuple[int, ...], gated: bool, **settings: Any) -> Plan:
    n, n2, n3 = (sum(sizes) // 2, 0, 0) if gated else (*sizes, 0, 0)[:3]
    programs = sum(cdiv(size, settings["BLOCK_N"]) for size in (n, n2, n3))
    return _launch(kernel, N=n, N2=n2, N3=n3, GATED=gated, **settings), programs, n + n2 + n3


_launch = functools.cache(Launch)


@functools.cache
def row_plan(
    sizes: tuple[int, ...],
    k: int,
    activation: Optional[str],
    gated: bool,
    gain: float,
    offset: float,
) -> Plan:
    variant = {"K": k, "ACTIVATION": activation, "GAIN": gain, "OFFSET": offset}
    return _plan(project_row, sizes, gated, **variant, **tuning.row_settings(sum(sizes), k, gated))


@functools.lru_cache(maxsize=4096)
def _rows_plan(
    rows: int,
    sizes: tuple[int, ...],
    k: int,
    itemsize: int,
    activation: Optional[str],
    gated: bool,
    gain: float,
    device: int,
) -> Optional[Plan]:
    """None where `project_many` or cuBLAS takes it."""
    if itemsize != 2 or not rows:
        return None
    n, variant = sum(sizes) // (1 + gated), {"K": k, "ACTIVATION": activation, "GAIN": gain}
    if rows <= 16:
        tile = tuning.few_settings(n, k, gated, device)
        return _plan(project_few, sizes, gated, **variant, **tile) if tile else None
    tile = tuning.tile_settings(rows, n, k, gated, device)
    if tile is None:
        return None
    launch, across, width = _plan(project_tiles, sizes, gated, **variant, **tile)
    return launch, across * cdiv(rows, tile["BLOCK_M"]), width


@functools.cache
def _many_launch(n: int, k: int, activation: Optional[str], up_first: bool) -> Launch:
    return Launch(project_many, N=n, K=k, ACTIVATION=activation, UP_FIRST=up_first, **tuning.MANY)
