"""A linear layer's weights as one value, which the matmuls and the autograd nodes take."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Optional

from torch import Tensor, nn
from torch.nn import functional as F

from .stock import Stock, is_stock

LINEAR = Stock(nn.Linear)


class Projection(NamedTuple):
    """`x @ weight.T + bias`. For a mixture, each tensor has the experts as its first dimension.

    A backward pass uses the same fields for the gradients, and for whether each one is needed.
    """

    weight: Tensor  # (outputs, inputs)
    bias: Optional[Tensor] = None  # (outputs,)

    def outputs(self) -> int:
        return self.weight.shape[-2]

    def inputs(self) -> int:
        return self.weight.shape[-1]

    def linear(self, x: Tensor) -> Tensor:
        """From (..., inputs) to (..., outputs), in PyTorch."""
        return F.linear(x, self.weight, self.bias)


ABSENT = Projection._make([None] * len(Projection._fields))


def projection_of(layer: Any) -> Optional[Projection]:
    """The layer's weights, or None if it has to be called, as an adapter or a hooked layer does."""
    if not is_stock(layer, LINEAR):
        return None
    parameters = layer._parameters  # faster than `layer.weight`
    if "weight" not in parameters or "bias" not in parameters:  # as in a `DataParallel` replica
        return None
    return Projection(parameters["weight"], parameters["bias"])


def flatten(projections: Iterable[Projection]) -> list[Optional[Tensor]]:
    """Their tensors in a row, since autograd, custom ops and launches take no nested ones."""
    return [tensor for projection in projections for tensor in projection]


def unflatten(tensors: Sequence[Any]) -> tuple[Projection, ...]:
    size = len(Projection._fields)
    return tuple(Projection(*tensors[i : i + size]) for i in range(0, len(tensors), size))
