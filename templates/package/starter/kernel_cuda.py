"""The op in CUDA, whose source is in csrc/. Inputs are contiguous."""

from .._ops import ops

forward = ops.cuda_starter_forward.default  # (x) -> y
backward = ops.cuda_starter_backward.default  # (dy, x) -> dx
