"""Calls that between them reach a package's kernels. The cheapest of each kind comes first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from ...compare.whole_model import compare, perform
from ...core.errors import Refused
from ...model.width import Asked
from .cached_steps import CachedStep, cached_steps, masked_steps
from .cases import FEW, ONE, LayerCase, Size, one_for_each_layer
from .layer_trial import Trial
from .loss_trial import loss_trials
from .pairs import Pair
from .resize import resized
from .sampling_trial import sampling_trials
from .subject import Subject
from .true_sizes import pairs_of_twin
from .verdict import Failed, StockFailed

# Kernels are chosen by the number of rows. These pass each usual threshold, up to 1,024.
SIZES = (ONE, FEW, (2, 35), (2, 78), (8, 78), (14, 78))
LARGER = ((54, 78), (212, 78))
MOST_NUMBERS = 2**23  # in an input
ROUND_WIDTH = 128  # the least that a tiled matmul takes. A twin's own widths are awkward on purpose


class Probe(NamedTuple):
    label: str
    launch: Callable[[], object]  # runs the package's code alone
    verify: Callable[[], float]  # compares it with stock, and gives the share of the bound


def probes(
    subject: Subject, half: torch.dtype, is_needed: Callable[[], object], *, true_sizes: bool
) -> Iterator[Probe]:
    """Those at small sizes, and at the true ones if asked. Others follow while any `is_needed`."""
    small = [*subject.pairs, *subject.once(round_pairs)] if subject.replacements else []
    yield from _of_layers(small, SIZES, half)
    trials: list[Any] = [*loss_trials(subject, half), *sampling_trials(subject)]
    yield from (Probe(str(trial), trial.launch, trial.verify) for trial in trials)
    if not small:
        return
    yield from map(_of_step, masked_steps(subject))
    true = _at_true_sizes(subject, half)
    if true_sizes:
        yield from true
    rest = chain(_of_layers(small, LARGER, half), true, _many_wide_rows(subject, half))
    while is_needed() and (probe := next(rest, None)):
        yield probe


def _at_true_sizes(subject: Subject, half: torch.dtype) -> Iterator[Probe]:
    yield from _of_layers(subject.true_pairs, SIZES, half)
    yield from map(_of_step, subject.once(cached_steps))


def _many_wide_rows(subject: Subject, half: torch.dtype) -> Iterator[Probe]:
    yield from _of_layers([pair for pair in subject.true_pairs if pair.by_row], LARGER, half)


def _of_layers(pairs: list[Pair], sizes: Sequence[Size], half: torch.dtype) -> Iterator[Probe]:
    for size in sizes:
        for pair in pairs:
            for case in _cases(pair, size, half):
                try:
                    trial = Trial(pair, case)
                except StockFailed:  # such as a length that the model doesn't take
                    continue
                yield Probe(pair.setup.case, trial.launch, trial.verify)


def _cases(pair: Pair, size: Size, half: torch.dtype) -> Iterator[LayerCase]:
    if size[0] * size[1] * pair.width > MOST_NUMBERS:
        return
    for grad in (False, True)[: 1 + pair.has_backward]:
        yield LayerCase(size, torch.float32, grad)
        yield LayerCase(size, half, grad)
        if size == SIZES[3] and not pair.by_row:
            yield LayerCase(size, half, grad, padded=True)


def _of_step(step: CachedStep) -> Probe:
    kernel, stock = step.models.kernel, step.models.stock
    verify = partial(compare, kernel, stock, step.inputs, step.run)
    return Probe(step.label, partial(perform, step.run, kernel, step.inputs), verify)


def round_pairs(subject: Subject) -> list[Pair]:
    """Each layer at ROUND_WIDTH. If one can't be built so, its kernels may go unreached."""
    pairs = []
    for pair in one_for_each_layer([pair for pair in subject.pairs if pair.by_row]):
        with suppress(Failed, StockFailed):
            pairs.append(resized(pair, ROUND_WIDTH, 2 * ROUND_WIDTH))
    if not all(pair.by_row for pair in subject.pairs):
        asked = Asked(ROUND_WIDTH, 2 * ROUND_WIDTH)
        with suppress(Refused, Failed, StockFailed):
            found = pairs_of_twin(subject.models, asked, "round widths", bool)
            pairs += [pair for pair in found if not pair.by_row]
    return pairs
