"""The rotary embedding in Triton. A program takes all the q heads of a token, or all its k heads.

The inputs are read through their strides, since they are usually slices of a projection.
"""

import functools
from typing import Optional

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, take_turn
from ..attention.pairing_kernel import pairing
from ..attention.reference import rotary_width
from . import tuning


@triton.jit
def rotate_heads(
    x_ptr: tl.tensor,
    head_stride: int,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    y_ptr: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLE_STEP: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    col = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask = (head < HEADS) & (col < SIZE)
    own, partner, cos_col, sin_col, sign = pairing(col, ROTARY, PAIRS, ANGLES, BACKWARD)
    row = x_ptr + head.to(tl.int64) * head_stride
    x = tl.load(row + own, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(row + partner, mask=mask, other=0.0).to(tl.float32)
    cos = tl.load(cos_ptr + cos_col * ANGLE_STEP, mask=col < ROTARY, other=1.0).to(tl.float32)
    sin = tl.load(sin_ptr + sin_col * ANGLE_STEP, mask=col < ROTARY, other=0.0).to(tl.float32)
    tl.store(y_ptr + head * SIZE + col, x * cos + other * (sin * sign), mask=mask)


@triton.jit(do_not_specialize=["tokens"])
def rotate_tokens(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    new_q_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    q_batch_stride: int,
    q_token_stride: int,
    q_head_stride: int,
    k_batch_stride: int,
    k_token_stride: int,
    k_head_stride: int,
    angle_batch_stride: int,
    angle_token_stride: int,
    tokens: int,
    Q: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLE_STEP: tl.constexpr,
    BACKWARD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    PARTS: tl.constexpr = 2 if K > 0 else 1
    row = (tl.program_id(0) // PARTS).to(tl.int64)
    batch, token = row // tokens, row % tokens
    angles = batch * angle_batch_stride + token * angle_token_stride
    if tl.program_id(0) % PARTS == 0:
        rotate_heads(
            q_ptr + batch * q_batch_stride + token * q_token_stride, q_head_stride,
            cos_ptr + angles, sin_ptr + angles, new_q_ptr + row * (Q * SIZE),
            Q, SIZE, ROTARY, PAIRS, ANGLES, ANGLE_STEP, BACKWARD,
        )  # fmt: skip
    elif K > 0:
        rotate_heads(
            k_ptr + batch * k_batch_stride + token * k_token_stride, k_head_stride,
            cos_ptr + angles, sin_ptr + angles, new_k_ptr + row * (K * SIZE),
            K, SIZE, ROTARY, PAIRS, ANGLES, ANGLE_STEP, BACKWARD,
        )  # fmt: skip


def rotate(
    q: Tensor,
    k: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    pairs: str,
    angles: str,
    backward: bool,
) -> list[Tensor]:
    """Takes (batch, tokens, heads, size). With `backward`, q and k are the results' gradients."""
    batch, tokens, heads, size = q.shape
    if cos.stride() != sin.stride():
        cos, sin = cos.contiguous(), sin.contiguous()
    q, new_q = _by_rows(q), q.new_empty(q.shape)
    new_k, k_heads, k_strides = None, 0, (0, 0, 0)
    if k is not None:
        k, new_k = _by_rows(k), k.new_empty(k.shape)
        k_heads, k_strides = k.shape[2], k.stride()[:3]
    batch_stride, token_stride, step = cos.stride()
    rotary, count = rotary_width(cos, angles), batch * tokens
    launch = _launch(count, heads, k_heads, size, rotary, pairs, angles, step, backward)
    launch(
        count * (2 if k_heads else 1),
        (q, k, cos, sin, new_q, new_k),
        *q.stride()[:3],
        *k_strides,
        batch_stride if cos.shape[0] > 1 else 0,
        token_stride,
        tokens,
    )
    return [new_q] if new_k is None else [new_q, new_k]


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


@functools.lru_cache(maxsize=4096)
def _launch(
    tokens: int,
    q: int,
    k: int,
    size: int,
    rotary: int,
    pairs: str,
    angles: str,
    step: int,
    backward: bool,
) -> Launch:
    return cached_launch(
        rotate_tokens,
        Q=q,
        K=k,
        SIZE=size,
        ROTARY=rotary,
        PAIRS=pairs,
        ANGLES=angles,
        ANGLE_STEP=step,
        BACKWARD=backward,
        num_warps=tuning.warps(tokens, q, size, backward),
    )
