"""A causal convolution along the tokens of a projection, forward and backward, one part a launch.

Each row of a tile walks along its own stretch of tokens, and holds the last `TAPS` inputs in
registers, so an input is read once. Triton pipelines such a loop only if it is unrolled.

See `reference.convolve` for the shapes.
"""

# mypy: disable-error-code=assignment
# (The kernels build tuples an item at a time, as Triton has no lists.)

import functools
from collections.abc import Sequence
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from .._support.partial_sums import new_parts, totals
from ..mlp.activation_kernel import value_and_slope
from . import tuning
from .span import Parts, Span
from .window_kernel import column, read


@triton.jit
def locate_lanes(
    tokens: int,
    SPAN: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's number among those of its channels, its sequence, first tokens and channels."""
    across: tl.constexpr = (SPAN.width + BLOCK_COLS - 1) // BLOCK_COLS
    tile, down = (tl.program_id(0) // across).to(tl.int64), tl.cdiv(tokens, LANES * TURNS)
    first = ((tile % down).to(tl.int32) * LANES + tl.arange(0, LANES)[:, None]) * TURNS
    c = tl.program_id(0) % across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return tile, tile // down, first, c


@triton.jit
def load_weights(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, c: tl.tensor, SPAN: tl.constexpr, TAPS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Like every tuple here, the weights begin with the newest token's."""
    channel, mask, weights = SPAN.channel + c, c < SPAN.width, ()
    for back in tl.static_range(TAPS):
        weight = tl.load(weight_ptr + channel * TAPS + (TAPS - 1 - back), mask=mask, other=0.0)
        weights += (weight.to(tl.float32)[None, :],)
    bias = tl.zeros(c.shape, tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + channel, mask=mask, other=0.0).to(tl.float32)
    return weights, bias[None, :]


@triton.jit
def input_at(
    x_ptr: tl.tensor, t: tl.tensor, c: tl.tensor, tokens: int, SPAN: tl.constexpr
) -> tl.tensor:
    mask = (t >= 0) & (t < tokens) & (c < SPAN.width)
    return read(x_ptr + t.to(tl.int64) * SPAN.stride, c, mask, SPAN)


@triton.jit
def pushed(newest: tl.tensor, values: tl.tuple, TAPS: tl.constexpr) -> tl.tuple:
    moved = (newest,)
    for back in tl.static_range(TAPS - 1):
        moved += (values[back],)
    return moved


@triton.jit
def if_same_sequence(
    value: tl.tensor, sequences_ptr: tl.tensor, t: tl.tensor, back: tl.constexpr, tokens: int
) -> tl.tensor:
    """`value`, or zero if a packed sequence begins between token `t - back` and token `t`."""
    if sequences_ptr is not None and back > 0:
        mask = (t >= back) & (t < tokens)
        own = tl.load(sequences_ptr + t, mask=mask, other=0)
        value = tl.where(own == tl.load(sequences_ptr + t - back, mask=mask, other=0), value, 0.0)
    return value


@triton.jit(do_not_specialize=["tokens"])
def convolve_forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    window_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    y_ptr: tl.tensor,
    tokens: int,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    _, batch, first, c = locate_lanes(tokens, SPAN, LANES, TURNS, BLOCK_COLS)
    x_ptr += batch * tokens * SPAN.stride
    if sequences_ptr is not None:
        sequences_ptr += batch * tokens
    weights, bias = load_weights(weight_ptr, bias_ptr, c, SPAN, TAPS)
    c = c[None, :]
    inputs = ()
    for back in tl.static_range(1, TAPS + 1):
        x = input_at(x_ptr, first - back, c, tokens, SPAN)
        if window_ptr is not None:
            cached = window_ptr + (batch * CHANNELS + SPAN.channel + c + 1) * TAPS + first - back
            x += tl.load(cached, mask=(first < back) & (c < SPAN.width), other=0.0).to(tl.float32)
        inputs += (x,)
    for turn in tl.range(TURNS, num_stages=STAGES, loop_unroll_factor=TAPS):
        t = first + turn
        inputs = pushed(input_at(x_ptr, t, c, tokens, SPAN), inputs, TAPS)
        y = bias
        for back in tl.static_range(TAPS):
            y += weights[back] * if_same_sequence(inputs[back], sequences_ptr, t, back, tokens)
        if ACTIVATION is not None:
            y, _slope = value_and_slope(y, ACTIVATION)
        row = batch * tokens + t
        if mask_ptr is not None:
            y *= tl.load(mask_ptr + row, mask=t < tokens, other=0).to(tl.float32)
        tl.store(y_ptr + row * SPAN.width + c, y, mask=(t < tokens) & (c < SPAN.width))


@triton.jit(do_not_specialize=["tokens"])
def convolve_backward(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    weight_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    tokens: int,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """An input's gradient is whole `TAPS - 1` tokens later, so a lane walks on past its end."""
    tile, batch, first, c = locate_lanes(tokens, SPAN, LANES, TURNS, BLOCK_COLS)
    x_ptr += batch * tokens * SPAN.stride
    if sequences_ptr is not None:
        sequences_ptr += batch * tokens
    weights, bias = load_weights(weight_ptr, bias_ptr, c, SPAN, TAPS)
    c = c[None, :]
    zeros = tl.zeros((LANES, BLOCK_COLS), tl.float32)
    inputs, dinputs, dweights, dbias = (), (), (), zeros
    for back in tl.static_range(1, TAPS + 1):
        inputs += (input_at(x_ptr, first - back, c, tokens, SPAN),)
        dinputs, dweights = dinputs + (zeros,), dweights + (zeros,)  # noqa: RUF005
    for turn in tl.range(TURNS + TAPS, num_stages=STAGES, loop_unroll_factor=TAPS):
        t = first + turn
        row, is_real = batch * tokens + t, (t < tokens) & (c < SPAN.width)
        inputs = pushed(input_at(x_ptr, t, c, tokens, SPAN), inputs, TAPS)
        dy = tl.load(dy_ptr + row * SPAN.width + c, mask=is_real, other=0.0).to(tl.float32)
        if mask_ptr is not None:
            dy *= tl.load(mask_ptr + row, mask=t < tokens, other=0).to(tl.float32)
        y, seen = bias, ()
        for back in tl.static_range(TAPS):
            seen += (if_same_sequence(inputs[back], sequences_ptr, t, back, tokens),)
            y += weights[back] * seen[back]
        if ACTIVATION is not None:
            _value, slope = value_and_slope(y, ACTIVATION)
            dy *= slope
        own = tl.where(turn < TURNS, dy, 0.0)  # the next lane counts the later tokens
        before, dinputs_now, dweights_now = pushed(zeros, dinputs, TAPS), (), ()
        for back in tl.static_range(TAPS):
            share = if_same_sequence(dy, sequences_ptr, t, back, tokens)
            dinputs_now += (before[back] + weights[back] * share,)
            dweights_now += (dweights[back] + own * seen[back],)
        dinputs, dweights, dbias = dinputs_now, dweights_now, dbias + own
        is_own = (turn >= TAPS - 1) & (turn < TURNS + TAPS - 1)
        is_whole = is_own & (t - (TAPS - 1) < tokens) & (c < SPAN.width)
        oldest = (row - (TAPS - 1)) * SPAN.stride + column(c, SPAN)
        tl.store(dx_ptr + oldest, dinputs[TAPS - 1], mask=is_whole)

    channel = tile * CHANNELS + SPAN.channel + c
    if weight_parts_ptr is not None:
        for back in tl.static_range(TAPS):
            total = tl.sum(dweights[back], 0, keep_dims=True)
            tl.store(weight_parts_ptr + channel * TAPS + (TAPS - 1 - back), total, c < SPAN.width)
    if bias_parts_ptr is not None:
        tl.store(bias_parts_ptr + channel, tl.sum(dbias, 0, keep_dims=True), c < SPAN.width)


def forward(x: Tensor, weight: Tensor, *others: Optional[Tensor], parts: Parts) -> list[Tensor]:
    """The convolved parts. `others` are the bias, the window, the sequences and the mask."""
    batch, tokens, _ = x.shape
    results = []
    for span in parts.convolved:
        launch = _launch(convolve_forward, span, weight.shape, parts.activation, x.get_device())
        results.append(x.new_empty(batch, tokens, span.width))
        launch(_programs(launch, batch, tokens), (x, weight, *others, results[-1]), tokens)
    return results


def backward(
    grads: Sequence[Tensor], tensors: Sequence[Any], parts: Parts, needs: Sequence[bool]
) -> tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    """The gradient of the whole projection, and those of the weight and the bias that it `needs`.

    `tensors` are the projection, the weight, the bias, the sequences and the mask.
    """
    x, weight, bias, *_ = tensors
    batch, tokens, _ = x.shape
    variant = weight.shape, parts.activation, x.get_device()
    launches = [_launch(convolve_backward, span, *variant) for span in parts.convolved]
    learnt = tuple(p if is_needed else None for p, is_needed in zip((weight, bias), needs))
    shares = [new_parts(_tiles_down(launches[0], batch, tokens), p) for p in learnt]
    dx = torch.empty_like(x)
    for launch, dy in zip(launches, grads):
        launch(_programs(launch, batch, tokens), (dy.contiguous(), *tensors, dx, *shares), tokens)
    for span, grad in zip(parts.others, grads[len(launches) :]):
        span.of(dx).copy_(grad)
    found = iter(totals(shares, learnt))
    dweight, dbias = (None if parameter is None else next(found) for parameter in learnt)
    return dx, dweight, dbias


def _tiles_down(launch: Launch, batch: int, tokens: int) -> int:
    return batch * cdiv(tokens, launch.settings["LANES"] * launch.settings["TURNS"])


def _programs(launch: Launch, batch: int, tokens: int) -> int:
    across = cdiv(launch.settings["SPAN"].width, launch.settings["BLOCK_COLS"])
    return across * _tiles_down(launch, batch, tokens)


@functools.cache
def _launch(
    kernel: Any, span: Span, shape: torch.Size, activation: Optional[str], device: int
) -> Launch:
    tile = tuning.convolution_settings(span.width, kernel is convolve_backward, device)
    variant = {"SPAN": span, "CHANNELS": shape[0], "TAPS": shape[2], "ACTIVATION": activation}
    return Launch(kernel, **variant, **tile)
