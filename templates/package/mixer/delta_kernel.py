"""The gated delta rule: its gates for many tokens, and all of its recurrence for one."""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from .._support.maths import softplus
from .._support.tiling import Tiling, parts_for, total_of
from ..mlp.activation_kernel import logistic
from . import tuning
from .span import Parts, Span, with_span
from .window_kernel import convolved, read


@triton.jit
def gates_of(
    b: tl.tensor, a: tl.tensor, a_log_ptr: tl.tensor, dt_bias_ptr: tl.tensor, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The share that is written and the decay's log, each followed by its slope."""
    rate = -tl.exp(tl.load(a_log_ptr + head).to(tl.float32))
    a += tl.load(dt_bias_ptr + head).to(tl.float32)
    beta, beta_slope = logistic(b)
    softplus_slope, _ = logistic(a)
    return beta, beta_slope, rate * softplus(a), rate * softplus_slope


@triton.jit
def load_gates(
    pointers: tl.tuple, row: tl.tensor, head: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`gates_of` a tile. `pointers` are b, a, A_log and dt_bias."""
    b = read(pointers[0] + row * SPAN.stride, head, mask, SPAN)
    a = read(pointers[1] + row * SPAN.stride, head, mask, SPAN)
    return gates_of(b, a, pointers[2], pointers[3], tl.minimum(head, SPAN.width - 1))


@triton.jit(do_not_specialize=["rows"])
def gates_forward(
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    rows: int,
    SPAN: tl.constexpr,
    BETA_SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    head = tl.arange(0, BLOCK_COLS)[None, :]
    offsets, mask = row * SPAN.width + head, (row < rows) & (head < SPAN.width)
    beta, _, decay, _ = load_gates((b_ptr, a_ptr, a_log_ptr, dt_bias_ptr), row, head, mask, SPAN)
    tl.store(beta_ptr + offsets, BETA_SCALE * beta, mask=mask)
    tl.store(decay_ptr + offsets, decay, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def gates_backward(
    dbeta_ptr: tl.tensor,
    ddecay_ptr: tl.tensor,
    b_ptr: tl.tensor,
    a_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    db_ptr: tl.tensor,
    da_ptr: tl.tensor,
    a_log_parts_ptr: tl.tensor,
    dt_bias_parts_ptr: tl.tensor,
    rows: int,
    SPAN: tl.constexpr,
    BETA_SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    head = tl.arange(0, BLOCK_COLS)[None, :]
    offsets, mask = row * SPAN.width + head, (row < rows) & (head < SPAN.width)
    pointers = b_ptr, a_ptr, a_log_ptr, dt_bias_ptr
    _, beta_slope, decay, decay_slope = load_gates(pointers, row, head, mask, SPAN)
    dbeta = tl.load(dbeta_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    ddecay = tl.load(ddecay_ptr + offsets, mask=mask, other=0.0)
    tl.store(db_ptr + offsets, BETA_SCALE * dbeta * beta_slope, mask=mask)
    tl.store(da_ptr + offsets, ddecay * decay_slope, mask=mask)
    own, is_head = tl.program_id(0) * SPAN.width + head, head < SPAN.width
    if a_log_parts_ptr is not None:
        tl.store(a_log_parts_ptr + own, tl.sum(ddecay * decay, 0, keep_dims=True), is_head)
    if dt_bias_parts_ptr is not None:
        tl.store(dt_bias_parts_ptr + own, tl.sum(ddecay * decay_slope, 0, keep_dims=True), is_head)


@triton.jit
def delta_step(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    window_ptr: tl.tensor,
    state_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    B: tl.constexpr,
    A: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BETA_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has `BLOCK` columns of one head's state, which is (key size, value size)."""
    heads: tl.constexpr = A.width
    value_size: tl.constexpr = V.width // heads
    blocks: tl.constexpr = (value_size + BLOCK - 1) // BLOCK
    batch = (tl.program_id(0) // blocks // heads).to(tl.int64)
    head = tl.program_id(0) // blocks % heads
    i, j = tl.arange(0, WHOLE), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    state_ptr += ((batch * heads + head) * KEY_SIZE + i[:, None]) * value_size + j[None, :]
    mask = (i[:, None] < KEY_SIZE) & (j[None, :] < value_size)
    x_ptr += batch * V.stride
    pointers = x_ptr, window_ptr + batch * (V.channel + V.width) * TAPS, weight_ptr, bias_ptr
    key = head // (heads * KEY_SIZE // K.width) * KEY_SIZE + i
    take_turn(OVERLAP)

    state = tl.load(state_ptr, mask=mask, other=0.0).to(tl.float32)
    b, a = read(x_ptr, head, True, B), read(x_ptr, head, True, A)
    beta, _, decay, _ = gates_of(b, a, a_log_ptr, dt_bias_ptr, head)
    q = convolved(pointers, key, i < KEY_SIZE, Q, TAPS, ACTIVATION)
    k = convolved(pointers, key, i < KEY_SIZE, K, TAPS, ACTIVATION)
    v = convolved(pointers, head * value_size + j, j < value_size, V, TAPS, ACTIVATION)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_SIZE)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    state *= tl.exp(decay)
    state += k[:, None] * (BETA_SCALE * beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
    tl.debug_barrier()  # several warps hold the same values of a small state
    tl.store(state_ptr, state, mask=mask)
    y_ptr += (batch * heads + head) * value_size + j
    tl.store(y_ptr, tl.sum(state * q[:, None], 0), mask=j < value_size)


def step(x: Tensor, *rest: Any) -> Tensor:
    """`reference.delta_step`."""
    weight, bias, window, state, a_log, dt_bias, parts, beta_scale = rest
    y = x.new_empty(len(x), 1, parts.convolved[2].width)
    batch, heads, key_size, value_size = state.shape
    launch = _step(parts, key_size, value_size, weight.shape[2], beta_scale)
    programs = batch * heads * cdiv(value_size, launch.settings["BLOCK"])
    launch(programs, (x, weight, bias, window, state, a_log, dt_bias, y))
    return y


@functools.cache
def _step(parts: Parts, key_size: int, value_size: int, taps: int, beta_scale: float) -> Launch:
    spans = dict(zip("QKVBA", (*parts.convolved, *parts.others[1:])))
    variant = {"KEY_SIZE": key_size, "ACTIVATION": parts.activation, "BETA_SCALE": beta_scale}
    tile = tuning.step_settings(value_size, key_size)
    return Launch(delta_step, **spans, TAPS=taps, **variant, **tile)


def gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, scale: float) -> tuple[Tensor, ...]:
    """`reference.delta_gates`, for a `b` and an `a` that lie alike."""
    (b, span), (a, _) = with_span(b), with_span(a)
    shape, rows = (*b.shape[:2], span.width), b.numel() // span.width
    results = b.new_empty(shape), b.new_empty(shape, dtype=torch.float32)
    grid = _tiling(gates_forward, span, scale).grid(rows, span.width)
    grid.launch(grid.programs, (b, a, a_log, dt_bias, *results), rows)
    return results


def gate_gradients(
    grads: list[Tensor], tensors: tuple[Tensor, ...], scale: float, needs: tuple[bool, ...]
) -> tuple[Optional[Tensor], ...]:
    """Those of `tensors`, the arguments of `gates`. `needs` is for the two parameters."""
    (b, span), (a, _), parameters = with_span(tensors[0]), with_span(tensors[1]), tensors[2:]
    rows, db, da = b.numel() // span.width, b.new_empty(b.shape), a.new_empty(a.shape)
    grid = _tiling(gates_backward, span, scale).grid(rows, span.width)
    learnt = [p if is_needed else None for p, is_needed in zip(parameters, needs)]
    shares = [parts_for(parameter, grid.programs) for parameter in learnt]
    grid.launch(grid.programs, (*grads, b, a, *parameters, db, da, *shares), rows)
    return db, da, *map(total_of, shares, learnt)


@functools.cache
def _tiling(kernel: Any, span: Span, scale: float) -> Tiling:
    return Tiling(kernel, tuning.GATES, whole_rows=True, SPAN=span, BETA_SCALE=scale)
