"""The cases that a layer is tried on: sizes, dtypes, values and memory layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ...compare.tensors import dtype_name
from .pairs import Pair
from .subject import Subject

Change = Callable[[torch.Tensor], torch.Tensor]
Size = tuple[int, int]  # batch and tokens

# Kernels choose their path by the number of rows, so these straddle the usual thresholds.
ONE, FEW, SOME, MANY = (1, 1), (2, 3), (3, 7), (20, 31)
_ON_GPU = (ONE, FEW, (2, 8), (1, 17), (5, 13), MANY, (32, 32), (67, 63))


def _as_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class LayerCase:
    size: Size = FEW
    dtype: torch.dtype = torch.float32
    grad: bool = False
    frozen: Literal["input", "weights", None] = None
    note: str = ""
    padded: bool = False  # so that attention gets a mask
    values: Change = _as_is  # of the activations
    layout: Change = _as_is  # of the activations in memory
    gradient: Change = _as_is  # of the gradient that comes in

    def __str__(self) -> str:
        mode = f"{self.frozen} frozen" if self.frozen else "with grad" if self.grad else "no_grad"
        words = [f"{self.size[0]}x{self.size[1]} tokens", dtype_name(self.dtype), mode, self.note]
        words += ["padded"] * self.padded
        return ", ".join(filter(None, words))


def by_size(subject: Subject, *kinds: LayerCase) -> list[tuple[Pair, LayerCase]]:
    """Each kind of case from one token up, at the twin's widths and then at the model's."""
    small = (ONE, FEW, SOME, MANY) if subject.capped or not subject.gpu else _ON_GPU
    true = (ONE, SOME) if subject.capped else small
    main = [pair for pair in subject.true_pairs if not pair.brief]
    brief = [
        (pair, replace(kind, size=size))
        for pair in subject.true_pairs
        if pair.brief
        for kind in kinds
        for size in ((FEW,) if kind.grad or kind.dtype != torch.float32 else true)
    ]
    main = main if subject.package.has_model else []  # its pairs are the same
    return [
        (pair, case if case.dtype != torch.float32 and not case.grad else _affordable(pair, case))
        for pairs, sizes in ((subject.pairs, small), (main, true))
        for size in sizes
        for pair in pairs
        for case in (replace(kind, size=size) for kind in kinds)
    ] + brief


def main_paths(subject: Subject) -> list[tuple[Pair, LayerCase]]:
    """One case for each way through a layer: decoding, a few rows, a prefill and training."""
    half = subject.half
    cases = [LayerCase(ONE), LayerCase(FEW, half), LayerCase(FEW, grad=True), LayerCase(MANY, half)]
    pairs = subject.true_pairs if subject.gpu and subject.package.has_model else []
    return [(pair, _affordable(pair, case)) for case in cases for pair in subject.pairs + pairs]


def _affordable(pair: Pair, case: LayerCase) -> LayerCase:
    """Cut MANY rows for a layer such as attention, which takes the interpreter seconds for them."""
    too_slow = pair.setup.capped and not pair.by_row and case.size == MANY
    return replace(case, size=(3, 23)) if too_slow else case


def one_for_each_layer(pairs: Sequence[Pair]) -> list[Pair]:
    """A class that holds other children in some places, as a hybrid's block does, counts twice."""
    kinds = {
        (pair.site.use, *((type(part), part.training) for part in pair.stock.modules())): pair
        for pair in reversed(pairs)
    }
    return list(kinds.values())
