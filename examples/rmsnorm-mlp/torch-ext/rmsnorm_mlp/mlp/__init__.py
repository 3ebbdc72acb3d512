"""An MLP's projections and activation. In inference, the two are fused into one launch."""

from typing import Any, Optional

from torch import Tensor

from .._support.projection import Projection, projection_of
from .._support.runtime import autocast_dtype, needs_grad, use_kernel
from .._support.stock import has_own_code
from . import reference
from .activation import activate, cast_for
from .projection import Steps, fused_projection

__all__ = ["activate", "activation_name", "cast_for", "project"]


def activation_name(module: Any) -> str:
    """The kernels' name for it. Empty if its code has been replaced, since they won't run then."""
    return reference.activation_name(module) if has_own_code(type(module)) else ""


def project(
    x: Tensor, layer: Any, activation: Optional[str] = None, *, gated: bool = False
) -> Tensor:
    """`activate(layer(x))`. With `gated`, the layer outputs the gate and then the up half."""
    projection = for_inference(x, layer)
    if projection is not None:
        return fused_projection(x.contiguous(), [projection], Steps(activation, gated))
    y = layer(x)
    return y if activation is None else activate(y, activation, gated=gated)


def for_inference(x: Tensor, layer: Any, scale: Optional[Tensor] = None) -> Optional[Projection]:
    """The layer's weights, if a kernel with no backward can replace a call of it on `x`.

    `scale` is the weight of a norm that the same kernel applies.
    """
    projection = projection_of(layer)
    if projection is None:
        return None
    weight, bias = projection.weight, projection.bias
    fits = (
        not needs_grad(x, weight, bias, scale)
        and x.dtype == weight.dtype
        and x.shape[-1] == projection.inputs()
        and weight.is_contiguous()
        and (bias is None or bias.is_contiguous())
        and use_kernel(x, bias, scale)
        and autocast_dtype(x) is None
    )
    return projection if fits else None
