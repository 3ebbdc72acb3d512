"""RMSNorm followed by an MLP's first projection, in one launch when there is one token."""

from typing import Any, Optional

from torch import Tensor, nn

from .._support import backend
from .._support.runtime import fits_a_row, opaque
from ..mlp import direct_tensors, project, projected_like
from ..rms_norm import MAX_WIDTH, rms_norm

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
    """`project(rms_norm(x))`. Those two functions describe the arguments."""
    if x.numel() == x.shape[-1]:
        tensors = direct_tensors(x, layer, scale)
        if tensors is not None and fits_a_row(x, MAX_WIDTH, scale):
            x, scale = x.contiguous(), scale.contiguous()
            return _norm_projection(x, *tensors, activation, gated, scale, eps, offset)
    x = rms_norm(x, scale, eps, offset=offset, cast_first=cast_first)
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
