"""The q and k norms and the rotary embedding in Triton. Inputs are contiguous.

A program takes all the q heads of a token, or all its k and v heads. Each element is rotated with
a partner half the rotary width away, which is read a second time rather than shuffled.
"""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Launch, processor_count, take_turn
from ..norm.kernel import new_parts, totals


@triton.jit
def mean(x: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    total = tl.sum(x, axis=1, keep_dims=True) / SIZE
    if WHOLE:
        total = tl.sum(total, axis=0, keep_dims=True) / HEADS
    return total


@triton.jit
def indices(
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    col = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return head, col, (col + ROTARY // 2) % ROTARY, (head < HEADS) & (col < SIZE)


@triton.jit
def rotate_forward(
    x_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    y_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    head, col, partner, mask = indices(HEADS, SIZE, ROTARY)
    x = tl.load(x_ptr + head * SIZE + col, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(x_ptr + head * SIZE + partner, mask=mask, other=0.0).to(tl.float32)
    cos = tl.load(cos_ptr + col, mask=col < ROTARY, other=1.0).to(tl.float32)
    sin = tl.load(sin_ptr + col, mask=col < ROTARY, other=0.0).to(tl.float32)
    if weight_ptr is not None:
        weight_ptr += head * (SIZE * WHOLE)
        rstd = tl.rsqrt(mean(x * x, HEADS, SIZE, WHOLE) + eps)
        x *= rstd * (OFFSET + tl.load(weight_ptr + col, mask=mask, other=0.0).to(tl.float32))
        other *= rstd * (OFFSET + tl.load(weight_ptr + partner, mask, other=0.0).to(tl.float32))
    y = x * cos + other * tl.where(col < ROTARY // 2, -sin, sin)
    tl.store(y_ptr + head * y_stride + col, y, mask=mask)


@triton.jit
def place_by_head(
    token: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In (batch, heads, tokens, size): this token's first head, and the step to the next."""
    return (token // tokens * HEADS * tokens + token % tokens) * SIZE, tokens.to(tl.int64) * SIZE


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def heads_forward(
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    tokens: int,
    angle_rows: int,
    eps: float,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    token = (tl.program_id(0) // 2).to(tl.int64)
    x_ptr = qkv_ptr + token * ((Q + K + V) * SIZE)
    cos_ptr += token % angle_rows * ROTARY
    sin_ptr += token % angle_rows * ROTARY
    if tl.program_id(0) % 2 == 0:
        q_row = q_ptr + token * (Q * SIZE)
        rotate_forward(
            x_ptr, cos_ptr, sin_ptr, q_weight_ptr, q_row, SIZE, eps, Q, SIZE, ROTARY, WHOLE, OFFSET
        )
    else:
        first, step = token * (K * SIZE), SIZE
        if v_ptr is not None:
            head, col, _, mask = indices(V, SIZE, ROTARY)
            v = tl.load(x_ptr + (Q + K + head) * SIZE + col, mask=mask)
            first, step = place_by_head(token, tokens, K, SIZE)
        rotate_forward(
            x_ptr + Q * SIZE, cos_ptr, sin_ptr, k_weight_ptr, k_ptr + first, step,
            eps, K, SIZE, ROTARY, WHOLE, OFFSET,
        )  # fmt: skip
        if v_ptr is not None:
            first, step = place_by_head(token, tokens, V, SIZE)
            tl.store(v_ptr + first + head * step + col, v, mask=mask)


@triton.jit
def rotate_backward(
    dy_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: int,
    angle_rows: int,
    eps: float,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    ALL: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    head, col, partner, mask = indices(HEADS, SIZE, ROTARY)
    program = tl.program_id(0) // 3
    dweight = tl.zeros(mask.shape, tl.float32)
    for token in range(program.to(tl.int64), tokens, tl.num_programs(0) // 3):
        source = dy_ptr + (token * HEADS + head) * SIZE
        target = (token * ALL + FIRST + head) * SIZE + col
        angles = token % angle_rows * ROTARY
        dy = tl.load(source + col, mask=mask, other=0.0).to(tl.float32)
        other = tl.load(source + partner, mask=mask, other=0.0).to(tl.float32)
        cos = tl.load(cos_ptr + angles + col, mask=col < ROTARY, other=1.0).to(tl.float32)
        sin = tl.load(sin_ptr + angles + partner, mask=col < ROTARY, other=0.0).to(tl.float32)
        dx = dy * cos + other * tl.where(col < ROTARY // 2, sin, -sin)
        if weight_ptr is not None:
            x = tl.load(qkv_ptr + target, mask=mask, other=0.0).to(tl.float32)
            weight = tl.load(weight_ptr + head * (SIZE * WHOLE) + col, mask=mask, other=0.0)
            rstd = tl.rsqrt(mean(x * x, HEADS, SIZE, WHOLE) + eps)
            unit = tl.where(mask, x * rstd, 0.0)
            dweight += dx * unit
            dx *= OFFSET + weight.to(tl.float32)
            dx = (dx - unit * mean(dx * unit, HEADS, SIZE, WHOLE)) * rstd
        tl.store(dqkv_ptr + target, dx, mask=mask)

    if weight_ptr is not None:
        if WHOLE:
            tl.store(parts_ptr + (program * HEADS + head) * SIZE + col, dweight, mask=mask)
        else:
            share = tl.sum(dweight, axis=0, keep_dims=True)
            tl.store(parts_ptr + program * SIZE + col, share, mask=col < SIZE)


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def heads_backward(
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    q_parts_ptr: tl.tensor,
    k_parts_ptr: tl.tensor,
    tokens: int,
    angle_rows: int,
    eps: float,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    if tl.program_id(0) % 3 == 0:
        rotate_backward(
            dq_ptr, qkv_ptr, cos_ptr, sin_ptr, q_weight_ptr, dqkv_ptr, q_parts_ptr,
            tokens, angle_rows, eps, 0, Q, Q + K + V, SIZE, ROTARY, WHOLE, OFFSET,
        )  # fmt: skip
    elif tl.program_id(0) % 3 == 1:
        rotate_backward(
            dk_ptr, qkv_ptr, cos_ptr, sin_ptr, k_weight_ptr, dqkv_ptr, k_parts_ptr,
            tokens, angle_rows, eps, Q, K, Q + K + V, SIZE, ROTARY, WHOLE, OFFSET,
        )  # fmt: skip
    elif V > 0:
        head, col, _, mask = indices(V, SIZE, ROTARY)
        for token in range((tl.program_id(0) // 3).to(tl.int64), tokens, tl.num_programs(0) // 3):
            dv = tl.load(dv_ptr + (token * V + head) * SIZE + col, mask=mask)
            tl.store(dqkv_ptr + (token * (Q + K + V) + Q + K + head) * SIZE + col, dv, mask=mask)


def forward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    heads: tuple[int, ...],
    eps: float,
    offset: float,
    for_cache: bool,
) -> list[Tensor]:
    """Fills `empty_outputs`."""
    batch, tokens, width = qkv.shape
    size = width // sum(heads)
    outputs = empty_outputs(qkv, heads, for_cache)
    whole = _norms_whole(q_weight, k_weight, heads, size)
    launch = _launch(heads_forward, heads, size, cos.shape[2], whole, offset)
    tensors = (qkv, cos, sin, q_weight, k_weight, *outputs[:2], outputs[2] if for_cache else None)
    launch(2 * batch * tokens, tensors, tokens, cos.shape[0] * tokens, eps)
    return outputs


def empty_outputs(qkv: Tensor, heads: Sequence[int], for_cache: bool) -> list[Tensor]:
    """q and k as (batch, tokens, heads, size); or that q, then k and v with the heads first.

    A cache that holds tokens joins the second kind faster, as they are contiguous.
    """
    batch, tokens, width = qkv.shape
    size = width // sum(heads)
    q = qkv.new_empty((batch, tokens, heads[0], size))
    if for_cache:
        return [q, *(qkv.new_empty((batch, count, tokens, size)) for count in heads[1:])]
    return [q, qkv.new_empty((batch, tokens, heads[1], size))]


def backward(
    grads: list[Tensor],
    qkv: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    eps: float,
    offset: float,
) -> list[Tensor]:
    """From the gradients of q, k and v: that of `qkv`, and those of the weights if any."""
    batch, tokens, _, size = grads[0].shape
    heads = tuple(grad.shape[2] for grad in grads)
    dqkv = grads[0].new_empty((batch, tokens, sum(heads) * size))
    programs = min(batch * tokens, 4 * processor_count(cos.get_device()))
    parts = [new_parts(programs, weight) for weight in (q_weight, k_weight)]
    whole = _norms_whole(q_weight, k_weight, heads, size)
    launch = _launch(heads_backward, heads, size, cos.shape[2], whole, offset)
    tensors = (*grads, qkv, cos, sin, q_weight, k_weight, dqkv, *parts)
    launch(3 * programs, tensors, batch * tokens, cos.shape[0] * tokens, eps)
    return [dqkv, *totals(parts, (q_weight, k_weight))]


def _norms_whole(
    q_weight: Optional[Tensor], k_weight: Optional[Tensor], heads: tuple[int, ...], size: int
) -> bool:
    """Whether the norms span all heads, rather than each."""
    if q_weight is None or k_weight is None:
        return False
    widths = q_weight.numel(), k_weight.numel()
    if widths not in ((size, size), (heads[0] * size, heads[1] * size)):
        raise ValueError(f"Norm weights of widths {widths} don't fit {heads} heads of {size}.")
    return widths != (size, size)


@functools.cache
def _launch(
    kernel: Any, heads: tuple[int, ...], size: int, rotary: int, whole: bool, offset: float
) -> Launch:
    q, k, v = heads
    elements = triton.next_power_of_2(q) * triton.next_power_of_2(size)
    warps = min(16, max(1, elements // (1024 if kernel is heads_forward else 256)))
    return Launch(
        kernel,
        Q=q,
        K=k,
        V=v,
        SIZE=size,
        ROTARY=rotary,
        WHOLE=int(whole),
        OFFSET=offset,
        num_warps=warps,
    )
