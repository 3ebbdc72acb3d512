"""Calls that between them reach a package's kernels. The cheapest of each kind comes first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from ...compare.whole_model import compare, perform
from ...core.errors import Refused
from ...model.width import Asked
from .cached_steps import CachedStep, cached_steps, masked_steps
from .cases import FEW, ONE, LayerCase, Size, one_for_each_layer
from .examples import ExampleSubject
from .inventory import Kernel
from .layer_trial import Trial
from .loss_trial import loss_trials
from .own_tests import own_tests
from .pairs import Pair
from .resize import resized
from .subject import Subject
from .true_sizes import pairs_of_twin
from .verdict import Failed, StockFailed

# Kernels are chosen by the number of rows. These pass each usual threshold, up to 1,024.
SHORT, LONG = (ONE, FEW, (2, 35), (2, 78)), ((8, 78), (14, 78))
LONGEST = ((54, 78), (212, 78))
MOST_NUMBERS = 2**23  # in an input
ROUND_WIDTH = 128  # the least that a tiled matmul takes. A twin's own widths are awkward on purpose


class Probe(NamedTuple):
    label: str
    launch: Callable[[], object]  # runs the package's code alone
    verify: Callable[[], float | None]  # compares its results, and may give the share of the bound


def probes(
    subject: Subject, half: torch.dtype, left: Callable[[], list[Kernel]], *, true_sizes: bool
) -> Iterator[Probe]:
    """Those at small sizes, and at the true ones if asked. Others follow while kernels are `left`.

    The layers come first, since stock is the better witness, and the host's code is tried too.
    """
    if isinstance(subject, ExampleSubject):
        yield from _of_examples(subject, half, left, true_sizes)
        return
    small = [*subject.pairs, *subject.once(round_pairs)] if subject.replacements else []
    yield from _of_layers(small, SHORT + LONG, half)
    yield from (Probe(str(t), t.launch, t.verify) for t in loss_trials(subject, half))
    true = _at_true_sizes(subject, half) if small else iter(())
    if small:
        yield from map(_of_step, masked_steps(subject))
    if true_sizes:
        yield from true
    rest = chain(_of_ops(subject, left), _of_layers(small, LONGEST, half), true)
    rest = chain(rest, _many_wide_rows(subject, half) if small else ())
    while left() and (probe := next(rest, None)):
        yield probe


def _of_examples(
    subject: ExampleSubject, half: torch.dtype, left: Callable[[], list[Kernel]], true_sizes: bool
) -> Iterator[Probe]:
    yield from _of_layers(subject.pairs, SHORT + LONG, half)
    rest = _at_other_sizes(subject, half)
    if true_sizes:
        yield from rest
    rest = chain(_of_ops(subject, left), rest)
    while left() and (probe := next(rest, None)):
        yield probe


def _at_other_sizes(subject: ExampleSubject, half: torch.dtype) -> Iterator[Probe]:
    for pair in chain(subject.at_true_sizes(), subject.at_awkward_sizes()):
        yield from _of_layers([pair], [ONE], half)


def _of_ops(subject: Subject, left: Callable[[], list[Kernel]]) -> Iterator[Probe]:
    """A file's tests may also reach the other kernels of its folder."""
    for file in subject.files:
        if any(Path(kernel.file).parent == Path(file).parent for kernel in left()):
            yield from (Probe(n, t, t) for n, t in own_tests([file], subject.module.__name__))


def _at_true_sizes(subject: Subject, half: torch.dtype) -> Iterator[Probe]:
    yield from _of_layers(subject.true_pairs, SHORT, half)
    pairs = [p for p in subject.true_pairs if p.by_row or not _scans(p.models.stock)]
    yield from _of_layers(pairs, LONG, half)
    yield from map(_of_step, subject.once(cached_steps))


def _scans(model: torch.nn.Module) -> bool:
    """At true sizes, the stock code of Mamba and its kin takes gigabytes for each sequence."""
    return any(name.endswith("A_log") for name, _ in model.named_parameters())


def _many_wide_rows(subject: Subject, half: torch.dtype) -> Iterator[Probe]:
    yield from _of_layers([pair for pair in subject.true_pairs if pair.by_row], LONGEST, half)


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
        if size == SHORT[-1] and not pair.by_row:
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
