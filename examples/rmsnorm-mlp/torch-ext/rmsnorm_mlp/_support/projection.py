"""A linear layer's weights as one value, which the matmuls and the autograd nodes take."""

from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .stock import Stock, is_stock

LINEAR = Stock(nn.Linear)
# By the module and name of a quantised layer's class: `read(layer, x)`, which gives its
# `Projection`, or None if the layer has to be called on `x`. The files in quantized/ add these.
READERS: dict[tuple[str, str], Callable[[Any, Tensor], Any]] = {}


class Lora(NamedTuple):
    """`gain * dropout(x) @ a.T @ b.T`, in the dtype of `a` and `b`."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    keep: Optional[Tensor] = None  # (..., inputs): dropout's mask for this call, as booleans
    gain: float = 1.0
    dropout: float = 0.0  # the rate of a mask that hasn't been drawn yet
    drops_in: Optional[torch.dtype] = None  # the dtype to draw it for, if not that of `a`

    def linear(self, x: Tensor) -> Tensor:
        x = x.to(self.a.dtype)
        x = F.dropout(x, self.dropout) if self.keep is None else x * self.keep
        return F.linear(F.linear(x, self.a), self.b) * self.gain


class Packing(NamedTuple):
    """A quantised weight, as its library stores it. It takes no gradient."""

    format: Any  # see `quantized/format.py`
    tensors: tuple[Tensor, ...]  # its bytes, (outputs, inputs / format.per_byte), and its scales

    def shape(self) -> tuple[int, ...]:
        *outputs, width = self.tensors[0].shape
        return *outputs, width * self.format.per_byte


class Projection(NamedTuple):
    """`x @ weight.T + bias + lora(x)`. For a mixture, the experts are the first dimension.

    A backward pass uses the same fields for the gradients, and for whether each one is needed.
    """

    weight: Any  # a tensor, (outputs, inputs), or None if there is a `packing`
    bias: Optional[Tensor] = None  # (outputs,)
    lora: Optional[Lora] = None  # only from `decoder/adapters.py`
    packing: Optional[Packing] = None  # only from `quantized/`

    def outputs(self) -> int:
        return (self.weight.shape if self.packing is None else self.packing.shape())[-2]

    def inputs(self) -> int:
        return (self.weight.shape if self.packing is None else self.packing.shape())[-1]

    def dense(self, like: Tensor) -> Tensor:
        """The weight. A packed one is unpacked anew, to the dtype of `like`."""
        packing = self.packing
        return self.weight if packing is None else packing.format.unpack([packing], like)

    def linear(self, x: Tensor) -> Tensor:
        """From (..., inputs) to (..., outputs), in PyTorch."""
        y = F.linear(x, self.dense(x), self.bias)
        return y if self.lora is None else (y + self.lora.linear(x)).to(y.dtype)


ABSENT = Projection._make([None] * len(Projection._fields))


def projection_of(layer: Any) -> Optional[Projection]:
    """The layer's weights, or None if it has to be called, as an adapter or a hooked layer does."""
    if not is_stock(layer, LINEAR):
        return None
    parameters = layer._parameters  # faster than `layer.weight`
    if "weight" not in parameters or "bias" not in parameters:  # as in a `DataParallel` replica
        return None
    return Projection(parameters["weight"], parameters["bias"])


def stacked(layers: Sequence[Projection], like: Tensor) -> Tensor:
    """A copy of their `dense` weights, one above the other. Packed ones have the same format."""
    if packing := layers[0].packing:
        return packing.format.unpack([layer.packing for layer in layers], like)
    return torch.cat([layer.weight for layer in layers])


def flatten(projections: Iterable[Projection]) -> list[Optional[Tensor]]:
    """Their weights and biases in a row: autograd, custom ops and launches take nothing nested."""
    return [tensor for projection in projections for tensor in projection[:2]]


def unflatten(tensors: Sequence[Any]) -> tuple[Projection, ...]:
    return tuple(map(Projection, tensors[::2], tensors[1::2]))
