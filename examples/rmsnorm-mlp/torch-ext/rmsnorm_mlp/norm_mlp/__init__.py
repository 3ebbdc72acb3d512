"""RMSNorm followed by an MLP's first projection, in one launch when there is one token."""

from typing import Optional

from torch import Tensor, nn

from .._support.runtime import fits_a_row
from ..mlp import for_inference, project
from ..mlp.projection import Steps, fused_projection
from ..rms_norm import MAX_WIDTH, rms_norm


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
        projection = for_inference(x, layer, scale)
        if projection is not None and fits_a_row(x, MAX_WIDTH, scale):
            steps = Steps(activation, gated, scale.contiguous(), eps, offset)
            return fused_projection(x.contiguous(), [projection], steps)
    x = rms_norm(x, scale, eps, offset=offset, cast_first=cast_first)
    return project(x, layer, activation, gated=gated)
