"""An MLP's projections and activation. In inference, the two are fused into one launch."""

from typing import Optional

from torch import Tensor, nn

from .._support import backend
from .._support.runtime import autocast_dtype, is_plain_linear, needs_grad, opaque, use_kernel
from .activation import activate
from .reference import activation_name

if backend.AVAILABLE:
    from . import projection_kernel as kernel

__all__ = ["activate", "activation_name", "project"]


def project(
    x: Tensor, layer: nn.Module, activation: Optional[str] = None, *, gated: bool = False
) -> Tensor:
    """`activate(layer(x))`. With `gated`, the layer outputs the gate and then the up half."""
    tensors = direct_tensors(x, layer)
    if tensors is not None:
        return _projection(x.contiguous(), *tensors, activation, gated)
    y = layer(x)
    return y if activation is None else activate(y, activation, gated=gated)


def direct_tensors(
    x: Tensor, layer: nn.Module, scale: Optional[Tensor] = None
) -> Optional[tuple[Tensor, Optional[Tensor]]]:
    """The layer's weight and bias, if an inference-only kernel can replace a call to it.

    `scale` is the weight of a norm that the same kernel applies.
    """
    if not is_plain_linear(layer):
        return None
    weight, bias = layer._parameters["weight"], layer.bias
    direct = (
        not needs_grad(x, weight, bias, scale)
        and x.dtype == weight.dtype
        and x.shape[-1] == weight.shape[1]
        and weight.is_contiguous()
        and (bias is None or bias.is_contiguous())
        and use_kernel(x, bias, scale)
        and autocast_dtype(x) is None
    )
    return (weight, bias) if direct else None


def projected_like(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0] // (1 + gated)))


# The kernel is chosen by the number of rows inside the op, so one compiled graph serves them all.
@opaque(projected_like)
def _projection(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    return kernel.forward(x, weight, bias, activation, gated)
