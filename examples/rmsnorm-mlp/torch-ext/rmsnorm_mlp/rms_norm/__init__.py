"""RMSNorm over the last dimension, in one launch."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.runtime import contiguous, fits_a_row, is_decoding, needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import kernel

MAX_WIDTH = 32768  # a whole row has to fit in registers


def rms_norm(
    x: Tensor,
    weight: Optional[Tensor],
    eps: float,
    *,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)`, computed in float32.

    `x` is (..., width), and `weight` is (width,) or (heads, width). `cast_first` rounds to the
    input's dtype before the weight is applied, as Llama does.
    """
    x = x.contiguous()
    if is_decoding(x, weight, MAX_WIDTH):
        return kernel.forward(x, weight, eps, offset, cast_first)
    if weight is not None and weight.dim() == 2:  # one row for each head
        y = rms_norm(x, None, eps) * (offset + weight.float())
        return y.to(reference.result_dtype(x, weight, cast_first))
    if not (use_kernel(x, weight) and fits_a_row(x, MAX_WIDTH, weight)):
        return reference.rms_norm(x, weight, eps, offset, cast_first)
    run = _RMSNorm.apply if needs_grad(x, weight) else _rms_norm_forward
    return run(x, contiguous(weight), eps, offset, cast_first)


def _output(x: Tensor, weight: Optional[Tensor], *rest: Any) -> Tensor:
    return torch.empty_like(x, dtype=reference.result_dtype(x, weight, cast_first=rest[-1]))


def _gradients(dy: Tensor, *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs[:2] if tensor is not None]


@opaque(_output)
def _rms_norm_forward(
    x: Tensor, weight: Optional[Tensor], eps: float, offset: float, cast_first: bool
) -> Tensor:
    return kernel.forward(x, weight, eps, offset, cast_first)


@opaque(_gradients)
def _rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Optional[Tensor], eps: float, offset: float
) -> list[Tensor]:
    return kernel.backward(dy.contiguous(), x, weight, eps, offset)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Optional[Tensor], eps: float, offset: float, cast_first: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, offset, cast_first
        return _rms_norm_forward(x, weight, eps, offset, cast_first)

    @staticmethod
    @backward_or_reference(reference.rms_norm)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        x, weight = ctx.saved_tensors
        grads = _rms_norm_backward(dy, x, weight, *ctx.settings[:-1])
        dweight = None if weight is None else grads[1]
        return grads[0], dweight, None, None, None
