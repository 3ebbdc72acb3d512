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
    wanted: tl.tensor,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The window with the new token in it, as (channels, taps); its offsets; and their mask."""
    tap = tl.arange(0, triton.next_power_of_2(TAPS))[None, :]
    offsets, mask = (SPAN.channel + c[:, None]) * TAPS + tap, wanted[:, None] & (tap < TAPS)
    kept = tl.load(window_ptr + offsets + 1, mask=mask & (tap < TAPS - 1), other=0.0)
    newest = read(x_ptr, c[:, None], wanted[:, None], SPAN)
    return tl.where(tap == TAPS - 1, newest, kept.to(tl.float32)), offsets, mask


@triton.jit
def convolved(
    pointers: tl.tuple,
    c: tl.tensor,
    wanted: tl.tensor,
    SPAN: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Zero for a channel that isn't wanted. `pointers` are x, the window, the weight and bias."""
    inputs, offsets, mask = moved_on(pointers[0], pointers[1], c, wanted, SPAN, TAPS)
    y = tl.sum(inputs * tl.load(pointers[2] + offsets, mask=mask, other=0.0).to(tl.float32), 1)
    if pointers[3] is not None:
        y += tl.load(pointers[3] + SPAN.channel + c, mask=wanted, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        y, _ = value_and_slope(y, ACTIVATION)
    return y


@triton.jit
def slide(
    x_ptr: tl.tensor, window_ptr: tl.tensor, c: tl.tensor, SPAN: tl.constexpr, TAPS: tl.constexpr
) -> None:
    inputs, offsets, mask = moved_on(x_ptr, window_ptr, c, c < SPAN.width, SPAN, TAPS)
    tl.debug_barrier()  # another thread may not have read what this one overwrites
    tl.store(window_ptr + offsets, inputs, mask=mask)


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
