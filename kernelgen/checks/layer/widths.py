"""Awkward widths and an empty batch are right, or refused by name."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress

import torch

from ..harness.pairs import Pair
from ..harness.resize import resized
from ..harness.subject import Subject
from ..harness.trial import FEW, ONE, Case, Trial, one_for_each_layer, try_all
from ..harness.verdict import Failed, Skipped, StockFailed

# Each with the most that any other size of a parameter may be.
WIDTHS = {1: 37, 7: 37, 576: 88, 4097: 37, 102_400: 5}
_REFUSALS = (ValueError, NotImplementedError, RuntimeError, AssertionError)


def run(subject: Subject) -> str:
    pairs = one_for_each_layer([pair for pair in subject.pairs if pair.by_row])
    if not pairs:
        raise Skipped("The model sets the shapes that these layers take.")
    refused: set[int] = set()

    def verify(trial: Trial) -> float | None:
        try:
            return trial.verify()
        except _REFUSALS as error:
            if trial.pair in pairs or not _names_the_width(error, trial.pair.width):
                raise
            refused.add(trial.pair.width)
            return None

    cause = "a mask or a block size that assumes a friendly width. To refuse a width, name it."
    detail = try_all(subject, _cases(pairs, refused), cause, verify)
    return detail + f" Refused by name: {', '.join(map(str, sorted(refused)))}." * bool(refused)


def _cases(pairs: list[Pair], refused: set[int]) -> Iterator[tuple[Pair, Case]]:
    for pair in pairs:
        yield from ((pair, Case((1, 0), grad=grad)) for grad in (False, True))
    for width, inner in WIDTHS.items():
        for small in pairs:
            try:
                with suppress(StockFailed):
                    pair = resized(small, width, inner)
                    yield from ((pair, case) for case in _at(width, pair.has_backward))
            except Failed as failure:
                if not _names_the_width(failure.__cause__, width):
                    raise
                refused.add(width)


def _at(width: int, grad: bool) -> list[Case]:
    if width > 10_000:  # the paths of inference take the interpreter too long
        return [Case(FEW, grad=grad)]
    # At width one a norm's gradient is nothing but rounding.
    return [Case(ONE), Case(FEW, grad=grad and width > 1), Case(FEW, torch.float16)]


def _names_the_width(error: BaseException | None, width: int) -> bool:
    """A deliberate refusal: raised by a `raise` or an `assert`, and about this width."""
    if not isinstance(error, _REFUSALS):
        return False
    source = (traceback.extract_tb(error.__traceback__)[-1].line or "").lstrip()
    named = re.search(rf"\b{width}\b|\bwidth|\b(hidden|feature).(size|dim)", str(error), re.I)
    return source.startswith(("raise", "assert")) and bool(named)
