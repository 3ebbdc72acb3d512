"""RMSNorm and an MLP's first projection. For one token they share a launch."""

from typing import Any, Optional

from torch import Tensor, nn

from .. import backend
from ..mlp import direct_tensors, project, projected_like
from ..norm import fits, norm
from ..runtime import needs_grad, opaque, use_kernel

if backend.AVAILABLE:
    from ..mlp import projection_kernel


def norm_project(
    x: Tensor,
    scale: Tensor,
    eps: float,
    layer: nn.Module,
    activation: Optional[str],
    *,
    gated: bool = False,
    offset: float = 0.0,
    cast_first: bool = False,
) -> Tensor:
    """`project(norm(x))`: see those two for the arguments."""
    if x.numel() == x.shape[-1] and not needs_grad(scale):
        tensors = direct_tensors(x, layer)
        if tensors is not None and use_kernel(x, scale) and fits(x, scale):
            x, scale = x.contiguous(), scale.contiguous()
            return _norm_projection(x, *tensors, activation, gated, scale, eps, offset)
    x = norm(x, scale, None, eps, offset=offset, cast_first=cast_first)
    return project(x, layer, activation, gated=gated)


def _output(*args: Any) -> Tensor:
    return projected_like(*args[:5])


@opaque(_output)
def _norm_projection(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    activation: Optional[str],
    gated: bool,
    scale: Tensor,
    eps: float,
    offset: float,
) -> Tensor:
    return projection_kernel.forward_row(x, weight, bias, activation, gated, scale, eps, offset)
