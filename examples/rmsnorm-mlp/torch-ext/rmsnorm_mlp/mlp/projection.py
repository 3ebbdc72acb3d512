"""A matmul with the steps before and after it, for inference."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import Projection, flatten, unflatten
from .._support.runtime import opaque
from .reference import Steps

if backend.AVAILABLE:
    from . import projection_kernel as kernel


def fused_projection(x: Tensor, layers: Sequence[Projection], steps: Steps) -> Tensor:
    """From a contiguous (..., inputs) to (..., outputs), with the layers' outputs side by side.

    There are up to `MOST_LAYERS` layers. All have a bias, or none has.
    """
    if torch.compiler.is_compiling():
        return _projection(x, flatten(layers), *steps)
    return kernel.forward(x, layers, steps)


def _output(x: Tensor, weights: list[Any], activation: Any, gated: bool, *rest: Any) -> Tensor:
    outputs = sum(layer.outputs() for layer in unflatten(weights))
    return x.new_empty((*x.shape[:-1], outputs // (1 + gated)))


# The kernel is chosen by the number of rows inside the op, so one compiled graph serves them all.
@opaque(_output)
def _projection(
    x: Tensor,
    weights: list[Optional[Tensor]],
    activation: Optional[str],
    gated: bool,
    scale: Optional[Tensor],
    eps: float,
    offset: float,
    residual: Optional[Tensor],
    gain: float,
) -> Tensor:
    steps = Steps(activation, gated, scale, eps, offset, residual, gain)
    return kernel.forward(x, unflatten(weights), steps)
