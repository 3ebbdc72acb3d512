"""A LayerNorm as one of a layer's steps."""

from typing import Any, NamedTuple, Optional

from torch import Tensor

from .._support import backend
from ..layer_norm import MAX_WIDTH, layer_norm, reference

if backend.AVAILABLE:
    from ..layer_norm import kernel


class LayerNorm(NamedTuple):
    """The variant of `layer_norm` that a child computes. Strings name its attributes.

    The methods need `eps` as a number. They take `x` as (..., width) and weights as (width,).
    """

    eps: Any
    weight: Optional[str] = "weight"
    bias: Optional[str] = None
    centered: bool = True
    offset: float = 0.0
    cast_first: bool = False
    gives: str = ""  # "weight": its weight's dtype. "autocast": float32 under autocast

    def fits(self, weight: Tensor, width: int) -> bool:
        return weight.shape == (width,) and width <= MAX_WIDTH

    def apply(self, x: Tensor, weight: Optional[Tensor], bias: Optional[Tensor] = None) -> Tensor:
        variant: Any = {
            "centered": self.centered,
            "offset": self.offset,
            "cast_first": self.cast_first,
        }
        return layer_norm(x, weight, bias, self.eps, **variant)

    def gradients(self, dy: Tensor, x: Tensor, weight: Tensor, added: Any = None) -> list[Tensor]:
        """Those of `x` and of `weight`, with no bias. `added` is summed into the first."""
        dx, dweight = kernel.backward(dy, x, weight, None, self.eps, self.centered, self.offset)
        return [dx if added is None else dx.add_(added), dweight]

    def reference(self, x: Tensor, weight: Tensor) -> Tensor:
        variant = self.centered, self.offset, self.cast_first
        return reference.layer_norm(x, weight, None, self.eps, *variant)
