"""LayerNorm over the last dimension, in one launch."""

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


def layer_norm(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    *,
    centered: bool = True,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * (offset + weight) + bias`, computed in float32.

    `x` is (..., width), and the parameters are (width,). `centered=False` takes the mean as zero,
    for an RMSNorm that has a bias. `cast_first` rounds to the input's dtype before the weight.
    """
    x = x.contiguous()
    if bias is None and is_decoding(x, weight, MAX_WIDTH):
        return kernel.forward(x, weight, None, eps, centered, offset, cast_first)
    if weight is not None and weight.dim() == 2 and bias is None:  # one row for each head
        y = layer_norm(x, None, None, eps, centered=centered) * (offset + weight.float())
        return y.to(reference.result_dtype(x, weight, cast_first))
    if not (use_kernel(x, weight, bias) and fits_a_row(x, MAX_WIDTH, weight, bias)):
        return reference.layer_norm(x, weight, bias, eps, centered, offset, cast_first)
    run = _LayerNorm.apply if needs_grad(x, weight, bias) else _layer_norm_forward
    return run(x, contiguous(weight), contiguous(bias), eps, centered, offset, cast_first)


def _output(x: Tensor, weight: Optional[Tensor], *rest: Any) -> Tensor:
    return torch.empty_like(x, dtype=reference.result_dtype(x, weight, cast_first=rest[-1]))


def _gradients(dy: Tensor, *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs[:3] if tensor is not None]


@opaque(_output)
def _layer_norm_forward(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    centered: bool,
    offset: float,
    cast_first: bool,
) -> Tensor:
    return kernel.forward(x, weight, bias, eps, centered, offset, cast_first)


@opaque(_gradients)
def _layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    centered: bool,
    offset: float,
) -> list[Tensor]:
    return kernel.backward(dy.contiguous(), x, weight, bias, eps, centered, offset)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Optional[Tensor],
        bias: Optional[Tensor],
        eps: float,
        centered: bool,
        offset: float,
        cast_first: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = eps, centered, offset, cast_first
        return _layer_norm_forward(x, weight, bias, eps, centered, offset, cast_first)

    @staticmethod
    @backward_or_reference(reference.layer_norm)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        x, weight, bias = ctx.saved_tensors
        grads = _layer_norm_backward(dy, x, weight, bias, *ctx.settings[:-1])
        dweight = None if weight is None else grads[1]
        dbias = None if bias is None else grads[-1]
        return grads[0], dweight, dbias, None, None, None, None
