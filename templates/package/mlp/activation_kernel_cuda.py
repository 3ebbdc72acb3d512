"""`activation(gate) * up` in CUDA: csrc/activation.cu. Inputs are contiguous."""

from typing import Optional

from torch import Tensor

from .._ops import ops
from .codes import ACTIVATION_CODES

_forward = ops.cuda_activation_forward.default
_backward = ops.cuda_activation_backward.default


def forward(x: Tensor, up: Optional[Tensor], activation: str, gated: bool) -> Tensor:
    return _forward(x, up, ACTIVATION_CODES[activation], gated)


def backward(
    dy: Tensor, x: Tensor, up: Optional[Tensor], activation: str, gated: bool
) -> list[Tensor]:
    """The gradients of `x`, and of `up` if it is a tensor of its own."""
    return _backward(dy, x, up, ACTIVATION_CODES[activation], gated)
