"""Mamba-2's recurrence for one token, with its convolution and its time step."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from .._support.maths import softplus
from . import tuning
from .span import Parts
from .window_kernel import convolved, read


@triton.jit
def mamba2_step(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    window_ptr: tl.tensor,
    state_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    y_ptr: tl.tensor,
    X: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    DT: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has `BLOCK` rows of one head's state, which is (head size, state size)."""
    heads: tl.constexpr = DT.width
    head_size: tl.constexpr = X.width // heads
    blocks: tl.constexpr = (head_size + BLOCK - 1) // BLOCK
    batch = (tl.program_id(0) // blocks // heads).to(tl.int64)
    head = tl.program_id(0) // blocks % heads
    i, j = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WHOLE)
    state_ptr += ((batch * heads + head) * head_size + i[:, None]) * STATE_SIZE + j[None, :]
    mask = (i[:, None] < head_size) & (j[None, :] < STATE_SIZE)
    x_ptr += batch * X.stride
    pointers = x_ptr, window_ptr + batch * (C.channel + C.width) * TAPS, weight_ptr, bias_ptr
    shared = head // (heads * STATE_SIZE // B.width) * STATE_SIZE + j
    take_turn(OVERLAP)

    state = tl.load(state_ptr, mask=mask, other=0.0).to(tl.float32)
    dt = softplus(read(x_ptr, head, True, DT) + tl.load(dt_bias_ptr + head).to(tl.float32))
    rate = -tl.exp(tl.load(a_log_ptr + head).to(tl.float32))
    skip = tl.load(skip_ptr + head).to(tl.float32)
    x = convolved(pointers, head * head_size + i, i < head_size, X, TAPS, ACTIVATION)
    b = convolved(pointers, shared, j < STATE_SIZE, B, TAPS, ACTIVATION)
    c = convolved(pointers, shared, j < STATE_SIZE, C, TAPS, ACTIVATION)
    state = state * tl.exp(rate * dt) + (x * dt)[:, None] * b[None, :]
    tl.debug_barrier()  # several warps hold the same values of a small state
    tl.store(state_ptr, state, mask=mask)
    y_ptr += (batch * heads + head) * head_size + i
    tl.store(y_ptr, tl.sum(state * c[None, :], 1) + x * skip, mask=i < head_size)


def step(x: Tensor, *rest: Any) -> Tensor:
    """`reference.mamba2_step`."""
    weight, bias, window, state, *parameters, parts = rest
    y = x.new_empty(len(x), 1, parts.convolved[0].width)
    batch, heads, head_size, state_size = state.shape
    launch = _step(parts, head_size, state_size, weight.shape[2])
    programs = batch * heads * cdiv(head_size, launch.settings["BLOCK"])
    launch(programs, (x, weight, bias, window, state, *parameters, y))
    return y


@functools.cache
def _step(parts: Parts, head_size: int, state_size: int, taps: int) -> Launch:
    spans = dict(zip(("X", "B", "C", "DT"), (*parts.convolved, parts.others[1])))
    variant = {"STATE_SIZE": state_size, "TAPS": taps, "ACTIVATION": parts.activation}
    return Launch(mamba2_step, **spans, **variant, **tuning.step_settings(head_size, state_size))
