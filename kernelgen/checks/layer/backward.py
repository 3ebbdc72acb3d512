"""The input and every parameter get the stock gradient, whichever of them are frozen."""

from ..harness.cases import FEW, ONE, LayerCase, by_size
from ..harness.layer_trial import try_all
from ..harness.subject import Subject


def run(subject: Subject) -> str:
    cases = by_size(subject, LayerCase(grad=True))
    cases += [
        (pair, LayerCase(size, grad=True, frozen=frozen))
        for pair in subject.pairs
        for size in (ONE, FEW)
        for frozen in ("weights", "input")
        if list(pair.stock.parameters())
    ]
    return try_all(subject, cases, "the backward formula, or what `forward` saves for it.")
