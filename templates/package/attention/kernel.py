"""The q and k norms and the rotary embedding in Triton. Inputs are contiguous.

A program takes all the q heads of a token, or all its k and v heads. `Q` counts the q heads alone,
and `GATED` is 1 if a gate follows each.
"""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, take_turn
from .._support.partial_sums import new_parts, totals
from .._support.slot import Slot
from . import tuning
from .pairing_kernel import pairing

Variant = tuple[float, str, str, bool]  # offset, pairs, angles and gated, as in `split_heads`


@triton.jit
def mean(x: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    total = tl.sum(x, axis=1, keep_dims=True) / SIZE
    if WHOLE:
        total = tl.sum(total, axis=0, keep_dims=True) / HEADS
    return total


@triton.jit
def indices(HEADS: tl.constexpr, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    col = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    return head, col, (head < HEADS) & (col < SIZE)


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
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    head, col, mask = indices(HEADS, SIZE)
    own, partner, cos_col, sin_col, sign = pairing(col, ROTARY, PAIRS, ANGLES, False)
    x_ptr += head * (SIZE + GATED * SIZE)
    x = tl.load(x_ptr + own, mask=mask, other=0.0).to(tl.float32)
    other = tl.load(x_ptr + partner, mask=mask, other=0.0).to(tl.float32)
    cos = tl.load(cos_ptr + cos_col, mask=col < ROTARY, other=1.0).to(tl.float32)
    sin = tl.load(sin_ptr + sin_col, mask=col < ROTARY, other=0.0).to(tl.float32)
    if weight_ptr is not None:
        weight_ptr += head * (SIZE * WHOLE)
        rstd = tl.rsqrt(mean(x * x, HEADS, SIZE, WHOLE) + eps)
        x *= rstd * (OFFSET + tl.load(weight_ptr + own, mask=mask, other=0.0).to(tl.float32))
        other *= rstd * (OFFSET + tl.load(weight_ptr + partner, mask, other=0.0).to(tl.float32))
    tl.store(y_ptr + head * y_stride + col, x * cos + other * (sin * sign), mask=mask)


@triton.jit
def place_by_head(
    token: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This token's offset in a (batch, heads, tokens, size) tensor, and the stride of a head."""
    return (token // tokens * HEADS * tokens + token % tokens) * SIZE, tokens.to(tl.int64) * SIZE


@triton.jit
def copy_gates(x_ptr: tl.tensor, gate_ptr: tl.tensor, Q: tl.constexpr, SIZE: tl.constexpr) -> None:
    head, col, mask = indices(Q, SIZE)
    gate = tl.load(x_ptr + (2 * head + 1) * SIZE + col, mask=mask)
    tl.store(gate_ptr + head * SIZE + col, gate, mask=mask)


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
    gate_ptr: tl.tensor,
    newest_ptr: tl.tensor,
    tokens: int,
    angle_rows: int,
    eps: float,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLE_WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `newest_ptr`, each sequence has one token, and k and v are a cache of `tokens`."""
    token = (tl.program_id(0) // 2).to(tl.int64)
    place = token
    if newest_ptr is not None:  # which was written long before the previous kernel
        place = token * tokens + tl.load(newest_ptr)
    take_turn(OVERLAP)
    FIRST_K: tl.constexpr = Q + GATED * Q
    x_ptr = qkv_ptr + token * ((FIRST_K + K + V) * SIZE)
    cos_ptr += token % angle_rows * ANGLE_WIDTH
    sin_ptr += token % angle_rows * ANGLE_WIDTH
    if tl.program_id(0) % 2 == 0:
        rotate_forward(
            x_ptr, cos_ptr, sin_ptr, q_weight_ptr, q_ptr + token * (Q * SIZE), SIZE,
            eps, Q, GATED, SIZE, ROTARY, PAIRS, ANGLES, WHOLE, OFFSET,
        )  # fmt: skip
    else:
        first, step = token * (K * SIZE), SIZE
        if v_ptr is not None:
            head, col, mask = indices(V, SIZE)
            v = tl.load(x_ptr + (FIRST_K + K + head) * SIZE + col, mask=mask)
            first, step = place_by_head(place, tokens, K, SIZE)
        rotate_forward(
            x_ptr + FIRST_K * SIZE, cos_ptr, sin_ptr, k_weight_ptr, k_ptr + first, step,
            eps, K, 0, SIZE, ROTARY, PAIRS, ANGLES, WHOLE, OFFSET,
        )  # fmt: skip
        if v_ptr is not None:
            first, step = place_by_head(place, tokens, V, SIZE)
            tl.store(v_ptr + first + head * step + col, v, mask=mask)
        if GATED:
            copy_gates(x_ptr, gate_ptr + token * (Q * SIZE), Q, SIZE)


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
    GATED: tl.constexpr,
    ALL: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLE_WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    head, col, mask = indices(HEADS, SIZE)
    own, partner, cos_col, sin_col, sign = pairing(col, ROTARY, PAIRS, ANGLES, True)
    program = tl.program_id(0) // 3
    dweight = tl.zeros(mask.shape, tl.float32)
    for token in range(program.to(tl.int64), tokens, tl.num_programs(0) // 3):
        source = dy_ptr + (token * HEADS + head) * SIZE
        target = (token * ALL + FIRST + head * (1 + GATED)) * SIZE + col
        angles = token % angle_rows * ANGLE_WIDTH
        dy = tl.load(source + own, mask=mask, other=0.0).to(tl.float32)
        other = tl.load(source + partner, mask=mask, other=0.0).to(tl.float32)
        cos = tl.load(cos_ptr + angles + cos_col, mask=col < ROTARY, other=1.0).to(tl.float32)
        sin = tl.load(sin_ptr + angles + sin_col, mask=col < ROTARY, other=0.0).to(tl.float32)
        dx = dy * cos + other * (sin * sign)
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


@triton.jit
def copy_backward(
    dy_ptr: tl.tensor,
    dqkv_ptr: tl.tensor,
    tokens: int,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    ALL: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    head, col, mask = indices(HEADS, SIZE)
    for token in range((tl.program_id(0) // 3).to(tl.int64), tokens, tl.num_programs(0) // 3):
        dy = tl.load(dy_ptr + (token * HEADS + head) * SIZE + col, mask=mask)
        tl.store(dqkv_ptr + (token * ALL + FIRST + head * STEP) * SIZE + col, dy, mask=mask)


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def heads_backward(
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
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
    GATED: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    ANGLE_WIDTH: tl.constexpr,
    WHOLE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    FIRST_K: tl.constexpr = Q + GATED * Q
    ALL: tl.constexpr = FIRST_K + K + V
    if tl.program_id(0) % 3 == 0:
        rotate_backward(
            dq_ptr, qkv_ptr, cos_ptr, sin_ptr, q_weight_ptr, dqkv_ptr, q_parts_ptr,
            tokens, angle_rows, eps, 0, Q, GATED, ALL,
            SIZE, ROTARY, PAIRS, ANGLES, ANGLE_WIDTH, WHOLE, OFFSET,
        )  # fmt: skip
    elif tl.program_id(0) % 3 == 1:
        rotate_backward(
            dk_ptr, qkv_ptr, cos_ptr, sin_ptr, k_weight_ptr, dqkv_ptr, k_parts_ptr,
            tokens, angle_rows, eps, FIRST_K, K, 0, ALL,
            SIZE, ROTARY, PAIRS, ANGLES, ANGLE_WIDTH, WHOLE, OFFSET,
        )  # fmt: skip
    else:
        copy_backward(dv_ptr, dqkv_ptr, tokens, FIRST_K + K, V, 1, ALL, SIZE)
        if GATED:
            copy_backward(dgate_ptr, dqkv_ptr, tokens, 1, Q, 2, ALL, SIZE)


def forward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    heads: tuple[int, ...],
    eps: float,
    variant: Variant,
    for_cache: bool,
    slot: Optional[Slot] = None,
) -> list[Tensor]:
    """The rotated q and k, v if `for_cache`, and any gates, as `empty_outputs` describes them.

    With a `slot`, k and v are its buffers, and the one new token is written into them.
    """
    batch, tokens, width = qkv.shape
    size, gated = width // sum(heads), variant[3]
    outputs = empty_outputs(qkv, heads, gated, for_cache)
    newest, room = None, tokens
    if slot is not None:
        outputs[1], outputs[2], newest = slot
        room = slot.keys.shape[2]
    heads = (heads[0] // 2, *heads[1:]) if gated else heads
    whole = _norms_whole(q_weight, k_weight, heads, size)
    launch = _launch(heads_forward, batch * tokens, heads, size, cos.shape[2], whole, variant)
    v, gate = outputs[2] if for_cache else None, outputs[-1] if gated else None
    tensors = (qkv, cos, sin, q_weight, k_weight, *outputs[:2], v, gate, newest)
    launch(2 * batch * tokens, tensors, room, cos.shape[0] * tokens, eps)
    return outputs


def empty_outputs(qkv: Tensor, heads: Sequence[int], gated: bool, for_cache: bool) -> list[Tensor]:
    """q, k and any gates as (batch, tokens, heads, size).

    With `for_cache`, q, k and v are (batch, heads, tokens, size). k and v are then contiguous,
    which a KV cache appends faster.
    """
    batch, tokens, width = qkv.shape
    size, count, new = width // sum(heads), heads[0] // (1 + gated), qkv.new_empty
    if for_cache:
        strides = tokens * count * size, size, count * size, 1
        q = qkv.new_empty_strided((batch, count, tokens, size), strides)
        outputs = [q, new(batch, heads[1], tokens, size), new(batch, heads[2], tokens, size)]
    else:
        outputs = [new(batch, tokens, count, size), new(batch, tokens, heads[1], size)]
    return [*outputs, new(batch, tokens, count, size)] if gated else outputs


def backward(
    grads: list[Tensor],
    qkv: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    eps: float,
    variant: Variant,
) -> list[Tensor]:
    """The gradients of `qkv` and of any norm weights. `grads` are those of q, k, v and any gate."""
    batch, tokens, _, size = grads[0].shape
    heads = tuple(grad.shape[2] for grad in grads)
    dqkv = grads[0].new_empty((batch, tokens, sum(heads) * size))
    programs = tuning.backward_programs(batch * tokens, cos.get_device())
    parts = [new_parts(programs, weight) for weight in (q_weight, k_weight)]
    whole = _norms_whole(q_weight, k_weight, heads[:3], size)
    launch = _launch(heads_backward, batch * tokens, heads[:3], size, cos.shape[2], whole, variant)
    tensors = (*[*grads, None][:4], qkv, cos, sin, q_weight, k_weight, dqkv, *parts)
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


@functools.lru_cache(maxsize=4096)
def _launch(
    kernel: Any,
    tokens: int,
    heads: tuple[int, ...],
    size: int,
    angle_width: int,
    whole: bool,
    variant: Variant,
) -> Launch:
    (q, k, v), (offset, pairs, angles, gated) = heads, variant
    return cached_launch(
        kernel,
        Q=q,
        K=k,
        V=v,
        GATED=int(gated),
        SIZE=size,
        ROTARY=2 * angle_width if angles == "pairs" else angle_width,
        PAIRS=pairs,
        ANGLES=angles,
        ANGLE_WIDTH=angle_width,
        WHOLE=int(whole),
        OFFSET=offset,
        num_warps=tuning.warps(tokens, q, size, kernel is heads_backward),
    )
