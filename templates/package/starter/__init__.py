"""Your op. It starts as a copy of its input: put your maths in `reference.py` and `kernel.py`."""

from typing import Any

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.runtime import needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import kernel


def starter(x: Tensor) -> Tensor:
    x = x.contiguous()
    if not use_kernel(x):
        return reference.starter(x)
    return _Op.apply(x) if needs_grad(x) else _starter_forward(x)


def _like_input(*tensors: Tensor) -> Tensor:
    return torch.empty_like(tensors[-1])


@opaque(_like_input)
def _starter_forward(x: Tensor) -> Tensor:
    return kernel.forward(x)


@opaque(_like_input)
def _starter_backward(dy: Tensor, x: Tensor) -> Tensor:
    return kernel.backward(dy.contiguous(), x)


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _starter_forward(x)

    @staticmethod
    @backward_or_reference(reference.starter)
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return _starter_backward(dy, *ctx.saved_tensors)
