"""Running checks in this process, and turning however each one ends into a result."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from ..core.errors import KernelgenError
from ..loading.package import Package
from ..model import ModelSource
from ..model.original import Originals
from . import catalog
from .harness.examples import ExampleSubject
from .harness.setup import OnStep
from .harness.subject import Subject
from .harness.verdict import Failed, Skipped, as_failure
from .job import Options
from .report import CheckResult


def check_here(
    package: Package, source: ModelSource, *, only: Sequence[str] = ("model",), seed: int = 0
) -> tuple[CheckResult, ...]:
    """Run checks with no worker, so with no guard against a hang or a crash.

    Without a GPU, Triton code runs only if TRITON_INTERPRET=1 was set before Triton's import.
    """
    return tuple(results(package, source, catalog.select(only), Options(seed=seed)))


def results(
    package: Package,
    source: ModelSource | Originals,
    names: Sequence[str],
    options: Options,
    on_step: OnStep = lambda step, timed: None,
    scratch_under: Path | None = None,
) -> Iterator[CheckResult]:
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=scratch_under)))
        # In TF32, their default, convolutions differ by algorithm far more than a kernel may.
        cleanup.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        kind: Any = Subject if package.has_model else ExampleSubject
        subject = kind(package, source, options, scratch, on_step, cleanup)
        loader_log = logging.getLogger("kernels")  # it warns of each layer that has no kernel
        cleanup.callback(loader_log.setLevel, loader_log.level)
        loader_log.setLevel(logging.ERROR)
        reported: dict[Failed, str] = {}
        for name in names:
            with warnings.catch_warnings(record=True, action="always") as warned:
                subject.begin(name, warned)
                for later, group in catalog.STARTED_WITH.items():
                    if later in names and catalog.group_of(name) == group:
                        with suppress(Exception):  # that check meets the same error, and reports it
                            subject.once(catalog.load(later).start)
                        subject.step("")
                result = _result(name, subject, reported)
            yield result


def _result(name: str, subject: Subject, reported: dict[Failed, str]) -> CheckResult:
    has_model = subject.package.has_model
    if name in catalog.NEED_A_MODEL and not has_model:
        return CheckResult(name, "skipped", "It is for a model of Transformers, and there is none.")
    try:
        return CheckResult(name, "passed", catalog.load(name, has_model).run(subject))
    except Skipped as reason:
        return CheckResult(name, "skipped", str(reason))
    except KernelgenError:
        raise
    except (Exception, SystemExit) as error:
        failure = as_failure(error, subject.package, subject.case)
    # Checks share their set-up. When that fails, the first to need it says so.
    if (first := reported.setdefault(failure, name)) != name:
        return CheckResult(name, "skipped", f"It can't run until `{first}` passes.")
    return CheckResult(name, "failed", failure.detail())
