"""The input and every parameter get the stock gradient, whichever of them are frozen."""

from ..harness.subject import Subject
from ..harness.trial import FEW, ONE, Case, by_size, try_all


def run(subject: Subject) -> str:
    cases = by_size(subject, Case(grad=True))
    cases += [
        (pair, Case(size, grad=True, frozen=frozen))
        for pair in subject.pairs
        for size in (ONE, FEW)
        for frozen in ("weights", "input")
        if list(pair.stock.parameters())
    ]
    return try_all(subject, cases, "the backward formula, or what `forward` saves for it.")
