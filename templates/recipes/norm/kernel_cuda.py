"""The norm in CUDA: csrc/norm_forward.cu and csrc/norm_backward.cu. Inputs are contiguous.

The ops allocate their results, because Python is what a one-row call spends its time on.
"""

from typing import Optional

from torch import Tensor

from .._ops import ops

_any_norm = ops.cuda_norm_forward.default
_llama_norm = ops.cuda_llama_norm_forward.default._op  # what `default` would go on to call


def forward(
    x: Tensor,
    weight: Optional[Tensor],
    bias: Optional[Tensor],
    eps: float,
    centered: bool,
    offset: float,
    cast_first: bool,
) -> Tensor:
    if cast_first and bias is None and not (centered or offset):
        return _llama_norm(x, weight, eps)
    return _any_norm(x, weight, bias, eps, centered, offset, cast_first)


# (dy, x, weight, bias, eps, centered, offset) -> the gradients of those of the three that exist
backward = ops.cuda_norm_backward.default
