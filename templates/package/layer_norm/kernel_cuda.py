"""LayerNorm in CUDA: csrc/layer_norm_forward.cu and layer_norm_backward.cu. Inputs are contiguous.

The ops allocate their own results, because a call on one row spends most of its time in Python.
"""

from .._ops import ops

# (x, weight, bias, eps, centered, offset, cast_first) -> y
forward = ops.cuda_layer_norm_forward.default
# (dy, x, weight, bias, eps, centered, offset) -> the gradients of x and of each parameter given
backward = ops.cuda_layer_norm_backward.default
