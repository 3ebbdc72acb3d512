"""The convolution for one token, from the cache's window of earlier inputs.

`x_ptr` is a sequence's row of the projection, and `window_ptr` its (channels, TAPS). `c` counts the
channels of one part.
"""

import functools
from typing import Optional

import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from ..mlp.activation_kernel import value_and_slope
from . import tuning
from .span import Parts


@triton.jit
def column(c: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    if SPAN.run < SPAN.width:
        c = c // SPAN.run * SPAN.pitch + c % SPAN.run
    return SPAN.start + c


@triton.jit
def read(x_ptr: tl.tensor, c: tl.tensor, mask: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    return tl.load(x_ptr + column(c, SPAN), mask=mask, other=0.0).to(tl.float32)


@triton.jit
def moved_on(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    c: tl.tensor,
    mask: tl.tensor,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The window with the new token in it, oldest first.

    Each tap is a vector of its own. Triton would lay a state out like a tile of taps, and slowly.
    """
    inputs = (read(x_ptr, c, mask, SPAN),)
    for tap in tl.static_range(TAPS - 1, 0, -1):
        kept = tl.load(window_ptr + (SPAN.channel + c) * TAPS + tap, mask=mask, other=0.0)
        inputs = (kept.to(tl.float32),) + inputs  # type: ignore[assignment]  # noqa: RUF005
    return inputs


@triton.jit
def convolved(
    pointers: tl.tuple,
    c: tl.tensor,
    mask: tl.tensor,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Zero outside the mask. `pointers` are x, the window, the weight and the bias."""
    inputs, y = (
        moved_on(pointers[0], pointers[1], c, mask, SPAN, TAPS),
        tl.zeros(c.shape, tl.float32),
    )
    if pointers[3] is not None:
        y = tl.load(pointers[3] + SPAN.channel + c, mask=mask, other=0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(pointers[2] + (SPAN.channel + c) * TAPS + tap, mask=mask, other=0.0)
        y += inputs[tap] * weight.to(tl.float32)
    if ACTIVATION is not None:
        y, _ = value_and_slope(y, ACTIVATION)
    return y


@triton.jit
def slide(
    x_ptr: tl.tensor, window_ptr: tl.tensor, c: tl.tensor, SPAN: tl.constexpr, TAPS: tl.constexpr
) -> None:
    inputs = moved_on(x_ptr, window_ptr, c, c < SPAN.width, SPAN, TAPS)
    tl.debug_barrier()  # another warp may not have read what this one overwrites
    for tap in tl.static_range(TAPS):
        tl.store(window_ptr + (SPAN.channel + c) * TAPS + tap, inputs[tap], mask=c < SPAN.width)


@triton.jit
def count_token(count_ptr: tl.tensor) -> None:
    if count_ptr is not None:  # noqa: SIM102  (this test is made at compile time)
        if tl.program_id(0) == 0:
            tl.atomic_add(count_ptr, 1, sem="relaxed")


@triton.jit
def convolve_one(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    window_ptr: tl.tensor,
    count_ptr: tl.tensor,
    y_ptr: tl.tensor,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For a mixer with no other state. The window moves on in the same launch."""
    blocks: tl.constexpr = (SPAN.width + BLOCK - 1) // BLOCK
    batch = (tl.program_id(0) // blocks).to(tl.int64)
    c = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x_ptr, window_ptr = x_ptr + batch * SPAN.stride, window_ptr + batch * SPAN.width * TAPS
    take_turn(OVERLAP)
    pointers = x_ptr, window_ptr, weight_ptr, bias_ptr
    y = convolved(pointers, c, c < SPAN.width, SPAN, TAPS, ACTIVATION)
    tl.store(y_ptr + batch * SPAN.width + c, y, mask=c < SPAN.width)
    slide(x_ptr, window_ptr, c, SPAN, TAPS)
    count_token(count_ptr)


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    window: Tensor,
    count: Optional[Tensor],
    parts: Parts,
) -> Tensor:
    batch, channels, taps = window.shape
    y = x.new_empty(batch, 1, channels)
    programs = batch * cdiv(channels, tuning.WINDOW_COLS)
    _launch(parts, taps)(programs, (x, weight, bias, window, count, y))
    return y


@functools.cache
def _launch(parts: Parts, taps: int) -> Launch:
    variant = {"SPAN": parts.convolved[0], "TAPS": taps, "ACTIVATION": parts.activation}
    return Launch(convolve_one, **variant, BLOCK=tuning.WINDOW_COLS)
