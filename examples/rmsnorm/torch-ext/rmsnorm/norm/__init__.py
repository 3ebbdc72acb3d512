"""RMSNorm and LayerNorm over the last dimension, in one launch."""

from typing import Any, Optional

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import backend
from ..runtime import contiguous, fall_back, is_decoding, needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import kernel

MAX_WIDTH = 32768  # a row stays in registers


def norm(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    *,
    centered: bool = False,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight) + bias`, computed in float32.

    `centered` subtracts the mean first, as LayerNorm does. `cast_first` rounds to the input's
    dtype before the weight is applied, as Llama does.
    """
    x = x.contiguous()
    if bias is None and is_decoding(x, weight, MAX_WIDTH):
        return kernel.forward(x, weight, None, eps, centered, offset, cast_first)
    if weight is not None and weight.dim() == 2 and bias is None:  # a row for each head
        y = norm(x, None, None, eps, centered=centered) * (offset + weight.float())
        return y.to(reference.result_dtype(x, weight, cast_first))
    if not (use_kernel(x, weight, bias) and fits(x, weight, bias)):
        return reference.norm(x, weight, bias, eps, centered, offset, cast_first)
    run = _Norm.apply if needs_grad(x, weight, bias) else _norm_forward
    return run(x, contiguous(weight), contiguous(bias), eps, centered, offset, cast_first)


def fits(x: Tensor, *parameters: Optional[Tensor]) -> bool:
    width = x.shape[-1]
    if not 0 < width <= MAX_WIDTH:
        return fall_back(f"the norm kernel takes widths from 1 to {MAX_WIDTH}")
    for parameter in parameters:
        if parameter is not None and parameter.shape != (width,):
            return fall_back("a norm's parameter isn't one row as wide as its input")
    return True


def _output(x: Tensor, weight: Optional[Tensor], *rest: Any) -> Tensor:
    return torch.empty_like(x, dtype=reference.result_dtype(x, weight, cast_first=rest[-1]))


def _gradients(dy: Tensor, *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs[:3] if tensor is not None]


@opaque(_output)
def _norm_forward(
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
def _norm_backward(
    dy: Tensor,
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    centered: bool,
    offset: float,
) -> list[Tensor]:
    return kernel.backward(dy.contiguous(), x, weight, bias, eps, centered, offset)


class _Norm(torch.autograd.Function):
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
        ctx.variant = eps, centered, offset
        return _norm_forward(x, weight, bias, eps, centered, offset, cast_first)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        x, weight, bias = ctx.saved_tensors
        grads = _norm_backward(dy, x, weight, bias, *ctx.variant)
        dweight = None if weight is None else grads[1]
        dbias = None if bias is None else grads[-1]
        return grads[0], dweight, dbias, None, None, None, None
