"""The norm in CUDA: csrc/norm_forward.cu and csrc/norm_backward.cu. Inputs are contiguous.

The ops allocate their results, because Python is what a one-row call spends its time on.
"""

from .._ops import ops

# (x, weight, bias, eps, centered, offset, cast_first) -> y
forward = ops.cuda_norm_forward.default
# (dy, x, weight, bias, eps, centered, offset) -> the gradients of those of the three that exist
backward = ops.cuda_norm_backward.default
