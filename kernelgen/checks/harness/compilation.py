"""Choosing which launches to compile for GPUs that aren't present, and starting the compiler."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ...compare.interpreter import RecordedLaunch
from ...compare.loss import IGNORED, adds_loss, loss_settings
from ...compare.tensors import dtype_name
from ...compare.whole_model import perform
from ...core.processes import ChildFailed
from . import machine
from .cached_steps import cached_steps
from .cases import FEW, MANY, ONE, LayerCase
from .compiler import compiling
from .layer_trial import Trial
from .pairs import Pair
from .subject import Subject
from .verdict import Failed, Skipped

TARGETS = {"sm_80": "cuda", "sm_90": "cuda", "gfx942": "rocm"}
Run = tuple[str, Callable[[], object]]  # at which size, and what launches the kernels


class Compilation:
    """Compiles in the background from the moment it is made, while the other checks run."""

    def __init__(self, subject: Subject) -> None:
        if subject.gpu:
            raise Skipped("It isn't needed here, because the kernels ran on a real GPU.")
        if not subject.has_triton:
            raise Skipped("The layers have no Triton code to compile.")
        if not machine.interprets():
            raise Skipped("Triton's interpreter isn't available here.")
        folders = " ".join(variant.name for variant in subject.variants)
        self.targets = [
            t for t, kind in TARGETS.items() if kind in folders or "universal" in folders
        ]
        self.work = _plan(subject, self.targets)
        if not self.work:
            raise Skipped("No Triton kernel for these GPUs was launched, so none can be compiled.")

        launches = [(target, launch) for _, target, launch in self.work]
        self._outcomes = subject.cleanup.enter_context(compiling(subject.variant, launches))

    def outcomes(self, subject: Subject) -> list[dict[str, Any]]:
        """For each piece of work: its `error`, or the `shared` memory that it needs."""
        outcomes = []
        for case, _, _ in self.work:
            subject.step(case)
            try:
                outcomes.append(next(self._outcomes))
            except ChildFailed as failure:
                raise Failed(f"The compiler died.\n{failure.last_lines(3)}") from None
        return outcomes


def _plan(subject: Subject, targets: list[str]) -> list[tuple[str, str, RecordedLaunch]]:
    """Each kernel once per target, in bfloat16 if possible. --full adds every specialisation."""
    launches: dict[object, tuple[str, RecordedLaunch]] = {}
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        runs = (_layer_runs, _cached_runs, _loss_runs)
        for where, run in [found for kind in runs for found in kind(subject, dtype)]:
            # The checks that run the kernel report any error.
            with subject.dry_run() as recorded, suppress(Exception):
                run()
            for launch in recorded:
                label = f"{launch.name} in {dtype_name(dtype)} at {where}"
                variant = (label, repr(launch.kwargs)) if subject.options.full else ()
                launches.setdefault((launch.module, launch.name, variant), (label, launch))
    return [
        (f"Compiling {label} for {target}", target, launch)
        for label, launch in launches.values()
        for target in targets
    ]


def _layer_runs(subject: Subject, dtype: torch.dtype) -> Iterator[Run]:
    def run(pair: Pair, case: LayerCase) -> None:
        trial = Trial(pair, case)
        trial.run(trial.kernel)

    for pair in [*reversed(subject.true_pairs), *subject.pairs] if subject.replacements else ():
        for size, grad in ((FEW, pair.has_backward), (ONE, False), (FEW, False), (MANY, False)):
            yield f"width {pair.width}", partial(run, pair, LayerCase(size, dtype, grad))


def _cached_runs(subject: Subject, dtype: torch.dtype) -> Iterator[Run]:
    if dtype == torch.float32 and subject.replacements:
        for step in subject.once(cached_steps):
            run = partial(perform, step.run, step.models.kernel, step.inputs)
            yield f"{step.tokens} cached tokens", run


def _loss_runs(subject: Subject, dtype: torch.dtype) -> Iterator[Run]:
    if not any(map(adds_loss, subject.layers.values())):
        return
    vocabulary = len(subject.skeleton.model.get_output_embeddings().weight)

    def run() -> None:
        model = subject.models.load()
        with subject.interpreter.dry():  # these launches are at the twin's sizes
            settings = loss_settings(model, subject.models.inputs(1, 2))
        if settings:
            shapes = [(2, 4), (vocabulary, 4), (vocabulary,)]
            hidden, weight, bias = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in shapes)
            rest = torch.zeros(2, dtype=torch.int64), IGNORED, settings.scale, settings.cap
            model.fused_loss(hidden, weight, bias if settings.has_bias else None, *rest).backward()

    yield f"a vocabulary of {vocabulary}", run
