"""The launch that ends a recurrent mixer's step: its gated norm, and the window's move.

The recurrence's launch can't move the window, since several of its programs read each channel.
"""

import functools
from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn
from . import tuning
from .norm_kernel import gated_norm
from .reference import Norm
from .span import Parts
from .window_kernel import count_token, read, slide


@triton.jit
def end_step(
    x_ptr: tl.tensor,
    window_ptr: tl.tensor,
    count_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    result_ptr: tl.tensor,
    eps: float,
    FIRST: tl.constexpr,  # the three convolved parts
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    Z: tl.constexpr,  # the gate's input
    TAPS: tl.constexpr,
    NORMS: tl.constexpr,  # a sequence's programs that each normalise SIZE values
    PROGRAMS: tl.constexpr,  # with those that each move BLOCK channels of one part
    SIZE: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GATE: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    batch, job = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS
    x_ptr += batch * Z.stride
    window_ptr += batch * (THIRD.channel + THIRD.width) * TAPS
    take_turn(OVERLAP)
    if job >= NORMS:
        part, c = (job - NORMS) % 3, (job - NORMS) // 3 * BLOCK + tl.arange(0, BLOCK)
        if part == 0:
            slide(x_ptr, window_ptr, c, FIRST, TAPS)
        elif part == 1:
            slide(x_ptr, window_ptr, c, SECOND, TAPS)
        else:
            slide(x_ptr, window_ptr, c, THIRD, TAPS)
    elif weight_ptr is not None:
        col = tl.arange(0, triton.next_power_of_2(SIZE))
        n, mask = job * SIZE + col, col < SIZE
        y = tl.load(y_ptr + batch * Z.width + n, mask=mask, other=0.0).to(tl.float32)
        weight = tl.load(weight_ptr + job * SIZE % WEIGHTS + col, mask, other=0.0).to(tl.float32)
        y = gated_norm(y, read(x_ptr, n, mask, Z), weight, eps, SIZE, GATE, GATE_FIRST)
        tl.store(result_ptr + batch * Z.width + n, y, mask=mask)
    count_token(count_ptr)


def forward(
    x: Tensor,
    window: Tensor,
    count: Optional[Tensor],
    parts: Parts,
    y: Tensor,
    weight: Optional[Tensor] = None,
    norm: Norm = Norm(1, 0.0),  # noqa: B008  (a tuple)
) -> Tensor:
    """`reference.slide`. Gives the gated norm of `y`, or `y` itself if there is no weight."""
    result, weights = (y, 0) if weight is None else (torch.empty_like(y), weight.numel())
    launch = _launch(parts, window.shape[2], weights, norm.size, *norm[2:])
    launch(len(x) * launch.settings["PROGRAMS"], (x, window, count, y, weight, result), norm.eps)
    return result


@functools.cache
def _launch(parts: Parts, taps: int, weights: int, size: int, gate: str, first: bool) -> Launch:
    spans = dict(zip(("FIRST", "SECOND", "THIRD", "Z"), (*parts.convolved, *parts.others)))
    norms = spans["Z"].width // size if weights else 0
    blocks = cdiv(max(span.width for span in parts.convolved), tuning.WINDOW_COLS)
    return Launch(
        end_step,
        **spans,
        TAPS=taps,
        NORMS=norms,
        PROGRAMS=norms + 3 * blocks,
        SIZE=size,
        WEIGHTS=weights,
        GATE=gate,
        GATE_FIRST=first,
        BLOCK=tuning.WINDOW_COLS,
        num_warps=4 if size <= 1024 else 8,
    )
