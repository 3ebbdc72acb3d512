"""A projection of one token with the least work on the host, which is what limits `generate`.

It takes the common case alone. `branch.infer` gives the same values for any other.
"""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.runtime import use_kernel
from .children import NOT_JOINED, join_norm, weights_of

if backend.AVAILABLE:
    from ..mlp.projection_kernel import row_plan
    from ..rms_norm import kernel as norm_kernel


def applies(x: Any) -> bool:
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and use_kernel(x)
        and x.numel() == x.shape[-1] > 0
        and x.is_contiguous()
        and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
    )


def project(
    x: Tensor,
    norm: Any,
    layers: list[Any],
    activation: Optional[str] = None,
    gated: bool = False,
    post_norm: Any = None,
    residual: Any = None,
) -> Optional[tuple[Tensor, list[int]]]:
    """`residual + post_norm(activation(layers(norm(x))))` and the layers' widths, or else None."""
    dtype, (*leading, k) = x.dtype, x.shape
    scale, (eps, offset, _), centered = NOT_JOINED if norm is None else join_norm(norm, dtype, k)
    weights = weights_of(layers, dtype, k)
    if weights is None or centered or (scale is None and norm is not None):
        return None
    sizes = [weight.shape[0] for weight in weights[::2]]
    if gated and sizes[0] != sizes[-1]:
        return None
    launch, programs, width = row_plan(tuple(sizes), k, activation, gated, 1.0, offset)
    y = x.new_empty(*leading, width)
    if residual is not None and not (
        type(residual) is Tensor
        and residual.dtype is dtype
        and residual.shape == y.shape
        and residual.is_contiguous()
    ):
        return None
    weights += [None] * (6 - len(weights))
    if post_norm is None:
        launch(programs, (x, scale, residual, y, *weights), eps)
        return y, sizes
    post_scale, post_variant, centered = join_norm(post_norm, dtype, width)
    if post_scale is None or centered:
        return None
    launch(programs, (x, scale, None, y, *weights), eps)
    return norm_kernel.forward(y, post_scale, *post_variant, residual), sizes
