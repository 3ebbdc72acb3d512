"""Awkward widths and an empty batch are right, or refused by name."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import torch

from ...core.errors import Refused
from ...model.width import Asked
from ..harness.cases import FEW, ONE, LayerCase, one_for_each_layer
from ..harness.layer_trial import Trial, try_all
from ..harness.pairs import Pair
from ..harness.resize import resized
from ..harness.subject import Subject
from ..harness.true_sizes import pairs_of_twin
from ..harness.verdict import Failed, Skipped, StockFailed

# Each with the most that any other size of a parameter may be.
WIDTHS = {1: 37, 7: 37, 576: 88, 4097: 37, 102_400: 5}
ODD_WIDTHS = (1044, 37)  # a twin's hidden size and MLP width
_REFUSALS = (ValueError, NotImplementedError, RuntimeError, AssertionError)


def run(subject: Subject) -> str:
    pairs = one_for_each_layer([pair for pair in subject.pairs if pair.by_row])
    refused: set[int] = set()
    others = _in_an_odd_twin(subject, refused)
    if not (pairs or others):
        raise Skipped("The model sets the shapes that these layers take.")

    def verify(trial: Trial) -> float | None:
        try:
            return trial.verify()
        except _REFUSALS as error:
            widths = ODD_WIDTHS if trial.pair in others else [trial.pair.width]
            named = [width for width in widths if _names_the_width(error, width)]
            if trial.pair in pairs or not named:
                raise
            refused.update(named)
            return None

    cause = "a mask or a block size that assumes a friendly width. To refuse a width, name it."
    in_twins = [(pair, case) for pair in others for case in _at(pair.width, pair.has_backward)]
    detail = try_all(subject, chain(_cases(pairs, refused), in_twins), cause, verify)
    return detail + f" Refused by name: {', '.join(map(str, sorted(refused)))}." * bool(refused)


def _in_an_odd_twin(subject: Subject, refused: set[int]) -> list[Pair]:
    """The layers that can't be rebuilt alone."""
    if all(pair.by_row for pair in subject.pairs):
        return []
    hidden, inner = ODD_WIDTHS
    for asked in (Asked(hidden, inner), Asked(None, inner)):  # the heads may not divide `hidden`
        try:
            with suppress(Refused, StockFailed):
                pairs = pairs_of_twin(subject.models, asked, f"MLP width {inner}", bool)
                return one_for_each_layer([pair for pair in pairs if not pair.by_row])
        except Failed as failure:
            if not (named := [w for w in ODD_WIDTHS if _names_the_width(failure.__cause__, w)]):
                raise
            refused.update(named)
    return []


def _cases(pairs: list[Pair], refused: set[int]) -> Iterator[tuple[Pair, LayerCase]]:
    for pair in pairs:
        yield from ((pair, LayerCase((1, 0), grad=grad)) for grad in (False, True))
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


def _at(width: int, grad: bool) -> list[LayerCase]:
    if width > 10_000:  # the paths of inference take the interpreter too long
        return [LayerCase(FEW, grad=grad)]
    # At width one a norm's gradient is nothing but rounding.
    return [LayerCase(ONE), LayerCase(FEW, grad=grad and width > 1), LayerCase(FEW, torch.float16)]


def _names_the_width(error: BaseException | None, width: int) -> bool:
    """A deliberate refusal: raised by a `raise` or an `assert`, and about this width."""
    if not isinstance(error, _REFUSALS):
        return False
    source = (traceback.extract_tb(error.__traceback__)[-1].line or "").lstrip()
    named = re.search(rf"\b{width}\b|\bwidth|\b(hidden|feature).(size|dim)", str(error), re.I)
    return source.startswith(("raise", "assert")) and bool(named)
