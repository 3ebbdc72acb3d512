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

from ..launch import Launch, cdiv, take_turn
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
def prefetch(
    weight_ptr: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Draws the start of these rows into L2 while the previous kernel runs. It is only a hint."""
    n = tl.minimum(first + tl.arange(0, BLOCK_N), N - 1)[:, None].to(tl.int64)
    lines = weight_ptr + n * K + tl.minimum(tl.arange(0, COLS // 64) * 64, K - 1)[None, :]
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    for half in tl.static_range(1 + GATED):
        tl.inline_asm_elementwise(code, "=r,l", [lines + half * N * K], tl.int32, False, 1)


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
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `scale_ptr`, `x` goes through RMSNorm first: its divisor is applied to the sums."""
    if OVERLAP and PREFETCH:
        prefetch(weight_ptr, tl.program_id(0) * BLOCK_N, N, K, GATED, BLOCK_N, PREFETCH)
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
def project_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    across = (N + BLOCK_N - 1) // BLOCK_N
    if OVERLAP and PREFETCH:
        prefetch(weight_ptr, tl.program_id(0) % across * BLOCK_N, N, K, GATED, BLOCK_N, PREFETCH)
    take_turn(OVERLAP)
    m = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = (tl.program_id(0) % across) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    weight_rows = weight_ptr + n.to(tl.int64) * K
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m * K + k[None, :], mask=(m < rows) & (k[None, :] < K), other=0.0)
        mask = (n < N) & (k[:, None] < K)
        y = tl.dot(x, tl.load(weight_rows + k[:, None], mask=mask, other=0.0), y)
        if GATED:
            up = tl.dot(x, tl.load(weight_rows + N * K + k[:, None], mask=mask, other=0.0), up)
    y = finish(y, up, bias_ptr, n, N, ACTIVATION, GATED)
    tl.store(y_ptr + m * N + n, y, mask=(m < rows) & (n < N))


def forward(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    outputs, k = weight.shape
    n, rows = outputs // (1 + gated), x.numel() // k
    if rows == 1:
        return forward_row(x, weight, bias, activation, gated)
    launch = None
    if x.element_size() == 2:
        launch = _tile_launch(tuning.band(rows), n, k, activation, gated, x.get_device())
    if launch is None:
        y = F.linear(x, weight, bias)
        return y if activation is None else activation_kernel.forward(y, None, activation, gated)
    y = x.new_empty((*x.shape[:-1], n))
    programs = cdiv(rows, launch.settings["BLOCK_M"]) * cdiv(n, launch.settings["BLOCK_N"])
    launch(programs, (x, weight, bias, y), rows)
    return y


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
    launch = _row_launch(n, k, activation, gated, offset, x.get_device())
    launch(cdiv(n, launch.settings["BLOCK_N"]), (x, weight, bias, scale, y), eps)
    return y


@functools.cache
def _row_launch(
    n: int, k: int, activation: Optional[str], gated: bool, offset: float, device: int
) -> Launch:
    tile = tuning.row_settings(n, k, gated, device)
    return Launch(project_row, N=n, K=k, ACTIVATION=activation, GATED=gated, OFFSET=offset, **tile)


@functools.cache
def _tile_launch(
    band: str, n: int, k: int, activation: Optional[str], gated: bool, device: int
) -> Optional[Launch]:
    tile = tuning.tile_settings(band, n, k, gated, device)
    if tile is None:
        return None
    return Launch(project_tile, N=n, K=k, ACTIVATION=activation, GATED=gated, **tile)
