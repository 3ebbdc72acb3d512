"""RMSNorm in CUDA: csrc/rms_norm_forward.cu and csrc/rms_norm_backward.cu. Inputs are contiguous.

The ops allocate their own results, because a call on one row spends most of its time in Python.
"""

from typing import Optional

from torch import Tensor

from .._ops import ops

_any_norm = ops.cuda_rms_norm_forward.default
_llama_norm = ops.cuda_llama_rms_norm_forward.default._op  # skips the Python call in `default`


def forward(
    x: Tensor, weight: Optional[Tensor], eps: float, offset: float, cast_first: bool
) -> Tensor:
    if cast_first and not offset:
        return _llama_norm(x, weight, eps)
    return _any_norm(x, weight, eps, offset, cast_first)


# (dy, x, weight, eps, offset) -> the gradients of x, and of weight if there is one
backward = ops.cuda_rms_norm_backward.default
