"""`activation(x @ gate.T) * (x @ up.T)` for inference. Inputs are contiguous.

csrc/projection.cu takes decode sizes, and cuBLAS the rest.
"""

from collections.abc import Sequence

from torch import Tensor

from .._ops import ops
from .._support.projection import Projection
from . import activation_kernel
from .codes import ACTIVATION_CODES
from .reference import Steps

_projection = ops.cuda_projection.default

# Every block reads all the tokens, so for a weight this large cuBLAS wins above eight tokens.
_LARGE_WEIGHT = 2**24


def forward(x: Tensor, layers: Sequence[Projection], steps: Steps) -> Tensor:
    """From (..., inputs) to (..., outputs). It takes one layer, and no residual."""
    (layer,), (activation, gated, scale, eps, offset, _, _) = layers, steps
    tokens = x.numel() // x.shape[-1]
    if tokens == 1 or _fits_a_tile(x, layer.weight, tokens):
        code = ACTIVATION_CODES[activation]
        return _projection(x, layer.weight, layer.bias, code, gated, scale, eps, offset)
    y = layer.linear(x)
    return y if activation is None else activation_kernel.forward(y, None, activation, gated)


def _fits_a_tile(x: Tensor, weight: Tensor, tokens: int) -> bool:
    return (
        0 < tokens <= (8 if weight.numel() > _LARGE_WEIGHT else 16)
        and x.element_size() == 2
        and x.shape[-1] % 8 == 0
        and x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    )
