"""`activation(x @ gate.T) * (x @ up.T)` in Triton, for inference. Inputs are contiguous.

One row is a stream over the weights. A few rows, or very many, go to the tensor cores with the
activation applied before the store. cuBLAS takes whatever `tuning.py` has no settings for.
"""

import functools
from typing import Optional

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import Launch, cdiv, processor_count, take_turn
from . import activation_kernel, tuning
from .activation_kernel import value_and_slope


@triton.jit
def finish(
    y: tl.tensor,
    up: tl.tensor,
    bias_ptr: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, mask=n < N, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias_ptr + N + n, mask=n < N, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        y, _ = value_and_slope(y, ACTIVATION)
    if GATED:
        y *= up
    return y


@triton.jit
def project_row(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    y_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `scale_ptr`, `x` goes through RMSNorm first: its divisor is applied to the sums."""
    take_turn(OVERLAP)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = weight_ptr + n[:, None].to(tl.int64) * K
    y = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)[None, :]
        mask = (n[:, None] < N) & (k < K)
        weight = tl.load(weight_rows + k, mask=mask, other=0.0)
        if GATED:
            up_weight = tl.load(weight_rows + N * K + k, mask=mask, other=0.0)
        x = tl.load(x_ptr + k, mask=k < K, other=0.0).to(tl.float32)
        if scale_ptr is not None:
            squares += x * x
            x *= OFFSET + tl.load(scale_ptr + k, mask=k < K, other=0.0).to(tl.float32)
        y += x * weight.to(tl.float32)
        if GATED:
            up += x * up_weight.to(tl.float32)

    rstd = 1.0
    if scale_ptr is not None:
        rstd = tl.rsqrt(tl.sum(squares) / K + eps)
    y = finish(tl.sum(y, 1) * rstd, tl.sum(up, 1) * rstd, bias_ptr, n, N, ACTIVATION, GATED)
    tl.store(y_ptr + n, y, mask=n < N)


@triton.jit(do_not_specialize=["rows"])
def project_few(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Up to 16 rows. Where outputs are too few to go round, `SPLIT` warps share each sum."""
    take_turn(OVERLAP)
    m = tl.arange(0, 16)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    across, down = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
    y = tl.zeros((16, BLOCK_N), tl.float32)
    if SPLIT > 1:
        part = tl.arange(0, SPLIT)[:, None, None] * BLOCK_K
        across, down = part + across, part + down
        y = tl.zeros((SPLIT, 16, BLOCK_N), tl.float32)
    up = tl.zeros_like(y)
    for first in range(0, K, SPLIT * BLOCK_K):
        k = first + across
        x = tl.load(x_ptr + m * K + k, mask=(m < rows) & (k < K), other=0.0)
        weights = weight_ptr + n.to(tl.int64) * K + first + down
        mask = (n < N) & (first + down < K)
        y = tl.dot(x, tl.load(weights, mask=mask, other=0.0), y)
        if GATED:
            up = tl.dot(x, tl.load(weights + N * K, mask=mask, other=0.0), up)
    if SPLIT > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    y = finish(y, up, bias_ptr, n, N, ACTIVATION, GATED)
    tl.store(y_ptr + m * N + n, y, mask=(m < rows) & (n < N))


@triton.jit(do_not_specialize=["rows"])
def project_many(
    x_tiles: tl.tensor,
    weight_tiles: tl.tensor,
    bias_ptr: tl.tensor,
    y_tiles: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A gated projection on Hopper. Programs stay resident, so loads overlap the activation.

    No `take_turn` here: an early start slows a whole model's prefill by more than it saves.
    """
    across, down = tl.cdiv(N, BLOCK), tl.cdiv(rows, BLOCK)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles go in bands of rows. A band stays in L2, and reads the weights once.
        band, place = tile // (BAND * across), tile % (BAND * across)
        height = tl.minimum(down - BAND * band, BAND)
        m, n = (BAND * band + place % height) * BLOCK, place // height * BLOCK
        both = tl.zeros((BLOCK, 2 * BLOCK), tl.float32)
        for k in range(0, K, BLOCK_K):
            weights = weight_tiles.load([0, n, k]).reshape(2 * BLOCK, BLOCK_K)
            both = tl.dot(x_tiles.load([m, k]), weights.T, both)
        y, up = both.reshape(BLOCK, 2, BLOCK).permute(0, 2, 1).split()
        y = finish(y, up, bias_ptr, n + tl.arange(0, BLOCK)[None, :], N, ACTIVATION, True)
        y_tiles.store([m, n], y.to(y_tiles.dtype))


def forward(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    outputs, k = weight.shape
    n, rows = outputs // (1 + gated), x.numel() // k
    if rows == 1:
        return forward_row(x, weight, bias, activation, gated)
    if x.element_size() == 2 and rows > 0:
        device = x.get_device()
        if rows <= 16 and (launch := _few_launch(n, k, activation, gated, device)):
            y = x.new_empty((*x.shape[:-1], n))
            launch(cdiv(n, launch.settings["BLOCK_N"]), (x, weight, bias, y), rows)
            return y
        aligned = x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
        if gated and aligned and tuning.fills_the_card(rows, n, k, device):
            return _forward_many(x, weight, bias, activation)
        if gated and activation is not None and tuning.wants_halves(rows, k):
            biases = (None, None) if bias is None else bias.chunk(2)
            gate, up = (F.linear(x, *half) for half in zip(weight.chunk(2), biases))
            return activation_kernel.forward(gate, up, activation, False)
    y = F.linear(x, weight, bias)
    return y if activation is None else activation_kernel.forward(y, None, activation, gated)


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
    outputs, k = weight.shape
    n = outputs // (1 + gated)
    y = x.new_empty((*x.shape[:-1], n))
    launch = _row_launch(n, k, activation, gated, offset)
    launch(cdiv(n, launch.settings["BLOCK_N"]), (x, weight, bias, scale, y), eps)
    return y


def _forward_many(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str]
) -> Tensor:
    outputs, k = weight.shape
    n, rows = outputs // 2, x.numel() // k
    block, block_k = tuning.MANY["BLOCK"], tuning.MANY["BLOCK_K"]
    y = x.new_empty((*x.shape[:-1], n))
    tiles = (
        TensorDescriptor(x, [rows, k], [k, 1], [block, block_k]),
        TensorDescriptor(weight, [2, n, k], [n * k, k, 1], [2, block, block_k]),
        bias,
        TensorDescriptor(y, [rows, n], [n, 1], [block, block]),
    )
    _many_launch(n, k, activation)(processor_count(x.get_device()), tiles, rows)
    return y


@functools.cache
def _row_launch(n: int, k: int, activation: Optional[str], gated: bool, offset: float) -> Launch:
    tile = tuning.row_settings(k, gated)
    return Launch(project_row, N=n, K=k, ACTIVATION=activation, GATED=gated, OFFSET=offset, **tile)


@functools.cache
def _few_launch(
    n: int, k: int, activation: Optional[str], gated: bool, device: int
) -> Optional[Launch]:
    tile = tuning.few_settings(n, k, gated, device)
    if tile is None:
        return None
    return Launch(project_few, N=n, K=k, ACTIVATION=activation, GATED=gated, **tile)


@functools.cache
def _many_launch(n: int, k: int, activation: Optional[str]) -> Launch:
    return Launch(project_many, N=n, K=k, ACTIVATION=activation, **tuning.MANY)
