"""The op in Triton, element by element in float32. Inputs are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv

BLOCK = 4096


@triton.jit(do_not_specialize=["count"])
def starter_forward(
    x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index, mask=index < count).to(tl.float32)
    y = x  # your maths goes here
    tl.store(y_ptr + index, y, mask=index < count)


@triton.jit(do_not_specialize=["count"])
def starter_backward(
    dy_ptr: tl.tensor, x_ptr: tl.tensor, dx_ptr: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dy = tl.load(dy_ptr + index, mask=index < count).to(tl.float32)
    x = tl.load(x_ptr + index, mask=index < count).to(tl.float32)
    slope = tl.full(x.shape, 1.0, tl.float32)  # and its derivative here
    tl.store(dx_ptr + index, dy * slope, mask=index < count)


_launch_forward = Launch(starter_forward, BLOCK=BLOCK, num_warps=8)
_launch_backward = Launch(starter_backward, BLOCK=BLOCK, num_warps=8)


def forward(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    _launch_forward(cdiv(x.numel(), BLOCK), (x, y), x.numel())
    return y


def backward(dy: Tensor, x: Tensor) -> Tensor:
    dx = torch.empty_like(x)
    _launch_backward(cdiv(x.numel(), BLOCK), (dy, x, dx), x.numel())
    return dx
