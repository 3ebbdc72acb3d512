"""`activation(x @ gate.T) * (x @ up.T)` for inference. Inputs are contiguous.

csrc/projection.cu takes decode sizes, and cuBLAS the rest.
"""

from typing import Optional

from torch import Tensor
from torch.nn import functional as F

from .._ops import ops
from .._support.runtime import contiguous
from . import activation_kernel
from .codes import ACTIVATION_CODES

_projection = ops.cuda_projection.default

# Every block reads all the tokens, so for a weight this large cuBLAS wins above eight tokens.
_LARGE_WEIGHT = 2**24


def forward(
    x: Tensor, weight: Tensor, bias: Optional[Tensor], activation: Optional[str], gated: bool
) -> Tensor:
    tokens = x.numel() // x.shape[-1]
    if tokens == 1 or _fits_a_tile(x, weight, tokens):
        code = ACTIVATION_CODES[activation]
        return _projection(x, weight, contiguous(bias), code, gated, None, 0.0, 0.0)
    y = F.linear(x, weight, bias)
    return y if activation is None else activation_kernel.forward(y, None, activation, gated)


def forward_row(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    activation: Optional[str],
    gated: bool,
    scale: Optional[Tensor] = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    """`forward` for one row, which goes through RMSNorm first if there is a `scale`."""
    code = ACTIVATION_CODES[activation]
    return _projection(x, weight, contiguous(bias), code, gated, scale, eps, offset)


def _fits_a_tile(x: Tensor, weight: Tensor, tokens: int) -> bool:
    return (
        0 < tokens <= (8 if weight.numel() > _LARGE_WEIGHT else 16)
        and x.element_size() == 2
        and x.shape[-1] % 8 == 0
        and x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    )
