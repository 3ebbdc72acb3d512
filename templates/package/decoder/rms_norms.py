"""An RMSNorm as one of a layer's steps."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.runtime import opaque
from ..rms_norm import MAX_WIDTH, reference, rms_norm

if backend.AVAILABLE:
    from ..rms_norm import kernel


class RmsNorm(NamedTuple):
    """The variant of `rms_norm` that a child computes. Strings name its attributes.

    The methods need `eps` as a number. They take `x` as (..., width) and weights as (width,).
    """

    eps: Any
    weight: Optional[str] = "weight"
    offset: float = 0.0
    cast_first: bool = False
    gives: str = ""  # "weight": its weight's dtype. "autocast": float32 under autocast
    bias: None = None  # these two are fixed, and let it go wherever a `LayerNorm` does
    centered: bool = False

    def fits(self, weight: Tensor, width: int) -> bool:
        return weight.shape == (width,) and width <= MAX_WIDTH

    def apply(self, x: Tensor, weight: Optional[Tensor], bias: None = None) -> Tensor:
        return rms_norm(x, weight, self.eps, offset=self.offset, cast_first=self.cast_first)

    def apply_and_add(self, x: Tensor, weight: Tensor, residual: Optional[Tensor]) -> Tensor:
        """`residual + norm(x)` in one launch, with no autograd node."""
        return _norm_and_add(x, weight, self.eps, self.offset, self.cast_first, residual)

    def gradients(self, dy: Tensor, x: Tensor, weight: Tensor, added: Any = None) -> list[Tensor]:
        """Those of `x` and of `weight`. `added` is summed into the first."""
        return kernel.backward(dy, x, weight, self.eps, self.offset, added)

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        return reference.rms_norm(x, weight, self.eps, self.offset, self.cast_first)


@opaque(lambda x, *rest: torch.empty_like(x))
def _norm_and_add(
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    cast_first: bool,
    residual: Optional[Tensor],
) -> Tensor:
    return kernel.forward(x, weight, eps, offset, cast_first, residual)
