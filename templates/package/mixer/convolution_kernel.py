"""A causal convolution along the tokens of a projection, forward and backward.

Each row of a tile walks along its own stretch of tokens, and holds the last `TAPS` inputs in
registers, so an input is read once. Triton pipelines such a loop only if it is unrolled.

Each of up to three parts has a contiguous result of its own, as the scans want them. See
`reference.convolve` for the shapes.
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

from .._support.launch import Launch, cached_launch, cdiv
from .._support.partial_sums import new_parts, totals
from ..mlp.activation_kernel import value_and_slope
from ..mlp.low_rank import three
from . import tuning
from .span import Parts
from .window_kernel import column


@triton.jit
def locate_lanes(
    tokens: int,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's number among those of its channels, its sequence, first tokens and channels."""
    across: tl.constexpr = (CHANNELS + BLOCK_COLS - 1) // BLOCK_COLS
    tile, down = (tl.program_id(0) // across).to(tl.int64), tl.cdiv(tokens, LANES * TURNS)
    first = ((tile % down).to(tl.int32) * LANES + tl.arange(0, LANES)[:, None]) * TURNS
    c = tl.program_id(0) % across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    return tile, tile // down, first, c


@triton.jit
def locate_parts(
    c: tl.tensor, pointers: tl.tuple, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each channel's column in the projection, its place in its part's tensor, and that width."""
    place = column(c, FIRST), pointers[0] + c, tl.full(c.shape, FIRST.width, tl.int32)
    return in_part(c, pointers[2], in_part(c, pointers[1], place, SECOND), THIRD)


@triton.jit
def in_part(c: tl.tensor, part_ptr: tl.tensor, place: tl.tuple, SPAN: tl.constexpr) -> tl.tuple:
    """`place`, with this part's values from its first channel on."""
    if SPAN is not None:
        is_in, own = c >= SPAN.channel, c - SPAN.channel
        place = (
            tl.where(is_in, column(own, SPAN), place[0]),
            tl.where(is_in, part_ptr + own, place[1]),
            tl.where(is_in, SPAN.width, place[2]),
        )
    return place


@triton.jit
def load_weights(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, c: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Like every tuple of taps here, the weights begin with the newest token's."""
    weights, bias = (), tl.zeros(c.shape, tl.float32)
    for back in tl.static_range(TAPS):
        weight = tl.load(weight_ptr + c * TAPS + (TAPS - 1 - back), mask=mask, other=0.0)
        weights += (weight.to(tl.float32)[None, :],)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + c, mask=mask, other=0.0).to(tl.float32)
    return weights, bias[None, :]


@triton.jit
def input_at(
    xs: tl.tensor, t: tl.tensor, mask: tl.tensor, tokens: int, STRIDE: tl.constexpr
) -> tl.tensor:
    mask &= (t >= 0) & (t < tokens)
    return tl.load(xs + t.to(tl.int64) * STRIDE, mask=mask, other=0.0).to(tl.float32)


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
    y2_ptr: tl.tensor,
    y3_ptr: tl.tensor,
    tokens: int,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    _, batch, first, c = locate_lanes(tokens, CHANNELS, LANES, TURNS, BLOCK_COLS)
    weights, bias = load_weights(weight_ptr, bias_ptr, c, c < CHANNELS, TAPS)
    c = c[None, :]
    columns, ys, width = locate_parts(c, (y_ptr, y2_ptr, y3_ptr), FIRST, SECOND, THIRD)
    xs, is_channel = x_ptr + batch * tokens * FIRST.stride + columns, c < CHANNELS
    if sequences_ptr is not None:
        sequences_ptr += batch * tokens
    inputs = ()
    for back in tl.static_range(1, TAPS + 1):
        x = input_at(xs, first - back, is_channel, tokens, FIRST.stride)
        if window_ptr is not None:
            cached = window_ptr + (batch * CHANNELS + c + 1) * TAPS + first - back
            x += tl.load(cached, mask=(first < back) & is_channel, other=0.0).to(tl.float32)
        inputs += (x,)
    for turn in tl.range(TURNS, num_stages=STAGES, loop_unroll_factor=TAPS):
        t = first + turn
        inputs = pushed(input_at(xs, t, is_channel, tokens, FIRST.stride), inputs, TAPS)
        y = bias
        for back in tl.static_range(TAPS):
            y += weights[back] * if_same_sequence(inputs[back], sequences_ptr, t, back, tokens)
        if ACTIVATION is not None:
            y, _slope = value_and_slope(y, ACTIVATION)
        row = batch * tokens + t
        if mask_ptr is not None:
            y *= tl.load(mask_ptr + row, mask=t < tokens, other=0).to(tl.float32)
        tl.store(ys + row * width, y, mask=(t < tokens) & is_channel)


@triton.jit(do_not_specialize=["tokens"])
def convolve_backward(
    dy_ptr: tl.tensor,
    dy2_ptr: tl.tensor,
    dy3_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sequences_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    weight_parts_ptr: tl.tensor,
    bias_parts_ptr: tl.tensor,
    tokens: int,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    TURNS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """An input's gradient is whole `TAPS - 1` tokens later, so a lane walks on past its end."""
    tile, batch, first, c = locate_lanes(tokens, CHANNELS, LANES, TURNS, BLOCK_COLS)
    weights, bias = load_weights(weight_ptr, bias_ptr, c, c < CHANNELS, TAPS)
    c = c[None, :]
    columns, dys, width = locate_parts(c, (dy_ptr, dy2_ptr, dy3_ptr), FIRST, SECOND, THIRD)
    xs, is_channel = x_ptr + batch * tokens * FIRST.stride + columns, c < CHANNELS
    if sequences_ptr is not None:
        sequences_ptr += batch * tokens
    zeros = tl.zeros((LANES, BLOCK_COLS), tl.float32)
    inputs, dinputs, dweights, dbias = (), (), (), zeros
    for back in tl.static_range(1, TAPS + 1):
        inputs += (input_at(xs, first - back, is_channel, tokens, FIRST.stride),)
        dinputs, dweights = dinputs + (zeros,), dweights + (zeros,)  # noqa: RUF005
    for turn in tl.range(TURNS + TAPS, num_stages=STAGES, loop_unroll_factor=TAPS):
        t = first + turn
        row, is_real = batch * tokens + t, (t < tokens) & is_channel
        inputs = pushed(input_at(xs, t, is_channel, tokens, FIRST.stride), inputs, TAPS)
        dy = tl.load(dys + row * width, mask=is_real, other=0.0).to(tl.float32)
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
        is_whole = is_own & (t - (TAPS - 1) < tokens) & is_channel
        oldest = (row - (TAPS - 1)) * FIRST.stride + columns
        tl.store(dx_ptr + oldest, dinputs[TAPS - 1], mask=is_whole)

    channel = tile * CHANNELS + c
    if weight_parts_ptr is not None:
        for back in tl.static_range(TAPS):
            total = tl.sum(dweights[back], 0, keep_dims=True)
            tl.store(weight_parts_ptr + channel * TAPS + (TAPS - 1 - back), total, is_channel)
    if bias_parts_ptr is not None:
        tl.store(bias_parts_ptr + channel, tl.sum(dbias, 0, keep_dims=True), is_channel)


def forward(x: Tensor, weight: Tensor, *others: Optional[Tensor], parts: Parts) -> list[Tensor]:
    """The convolved parts. `others` are the bias, the window, the sequences and the mask."""
    batch, tokens, _ = x.shape
    results = [x.new_empty(batch, tokens, span.width) for span in parts.convolved]
    launch, across, length = _plan(
        convolve_forward, batch * tokens, parts, weight.shape, x.get_device()
    )
    launch(batch * cdiv(tokens, length) * across, (x, weight, *others, *three(results)), tokens)
    return results


def backward(
    grads: Sequence[Tensor], tensors: Sequence[Any], parts: Parts, needs: Sequence[bool]
) -> tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    """The gradient of the whole projection, and those of the weight and the bias that it `needs`.

    `tensors` are the projection, the weight, the bias, the sequences and the mask.
    """
    x, weight, bias, *_ = tensors
    (batch, tokens, _), count = x.shape, len(parts.convolved)
    launch, across, length = _plan(
        convolve_backward, batch * tokens, parts, weight.shape, x.get_device()
    )
    tiles, dx = batch * cdiv(tokens, length), torch.empty_like(x)
    learnt = tuple(p if is_needed else None for p, is_needed in zip((weight, bias), needs))
    shares = [new_parts(tiles, parameter) for parameter in learnt]
    dys = three([grad.contiguous() for grad in grads[:count]])
    launch(tiles * across, (*dys, *tensors, dx, *shares), tokens)
    for span, grad in zip(parts.others, grads[count:]):
        span.of(dx).copy_(grad)
    found = iter(totals(shares, learnt))
    dweight, dbias = (None if parameter is None else next(found) for parameter in learnt)
    return dx, dweight, dbias


@functools.lru_cache(maxsize=4096)
def _plan(
    kernel: Any, rows: int, parts: Parts, shape: torch.Size, device: int
) -> tuple[Launch, int, int]:
    """The launch, its tiles across the channels, and a tile's tokens."""
    channels, _, taps = shape
    tile = tuning.convolution_settings(rows, channels, kernel is convolve_backward, device)
    spans = dict(zip(("FIRST", "SECOND", "THIRD"), three(parts.convolved)))
    launch = cached_launch(
        kernel, **spans, CHANNELS=channels, TAPS=taps, ACTIVATION=parts.activation, **tile
    )
    return launch, cdiv(channels, tile["BLOCK_COLS"]), tile["LANES"] * tile["TURNS"]
