"""The parent's side of `check`: start a worker, collect its results, and go on if it dies."""

import logging
import re
import signal
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import KernelgenError
from ..core.processes import Child, ChildFailed
from .catalog import COMPILING
from .job import Job, Ready, Step
from .places import in_package
from .report import CheckResult, Report
from .worker import run_job, warm_up, warm_up_fully, warm_up_to_compile

log = logging.getLogger(__name__)

MOST_HANGS = 3  # a kernel that hangs usually hangs in every check
_OUT_OF_TIME = "No answer within the time limit"


class Workers(NamedTuple):
    main: Child
    compiling: Child


_shared_workers: ContextVar[Workers | None] = ContextVar("workers", default=None)


@contextmanager
def warm_worker(*, fully: bool = True) -> Iterator[Workers]:
    """Let every `check` in the block share the workers' imports. Each runs in a fresh fork."""
    if shared := _shared_workers.get():
        yield shared
        return
    with (
        closing(Child(warm_up=warm_up_fully if fully else warm_up)) as main,
        closing(Child(warm_up=warm_up_to_compile)) as compiling,
    ):
        token = _shared_workers.set(workers := Workers(main, compiling))
        try:
            yield workers
        finally:
            _shared_workers.reset(token)


def supervise(job: Job) -> Report:
    results: list[CheckResult] = []
    log.info("Running %d check%s", len(job.names), "s" * (len(job.names) > 1))
    names = tuple(name for name in job.names if name != COMPILING)
    ready = compiled = None
    # The scratch folder is made here, because a worker that crashes can't clean up.
    with (
        tempfile.TemporaryDirectory(prefix="kernelgen-check-") as scratch,
        warm_worker(fully=False) as workers,
        ExitStack() as unfinished,
    ):
        if COMPILING in job.names:  # it works beside the others, and is read last
            compiled = workers.compiling.stream(
                run_job, replace(job, names=(COMPILING,)), Path(scratch)
            )
            unfinished.callback(workers.compiling.stop)
        while len(results) < len(names):
            rest = replace(job, names=names[len(results) :])
            events = workers.main.stream(run_job, rest, Path(scratch))
            ready, more = _collect(workers.main, events, job)
            results += more
            if sum(_OUT_OF_TIME in result.detail for result in results) >= MOST_HANGS:
                why = f"{MOST_HANGS} checks have already run out of time."
                results += [CheckResult(name, "skipped", why) for name in names[len(results) :]]
        if compiled:
            other, more = _collect(workers.compiling, compiled, job)
            ready, results = ready or other, results + more
            unfinished.pop_all()
    assert ready
    return Report(tuple(results), ready.model, ready.hardware, ready.versions)


def _collect(
    worker: Child, events: Generator[Any, None, None], job: Job
) -> tuple[Ready, list[CheckResult]]:
    """The results of one worker process. If it dies, the check that was running fails."""
    results, ready, step = [], None, None
    try:
        with closing(events):
            for event in events:
                match event:
                    case Ready():
                        ready = event
                    case Step():
                        if step is None:
                            progress = (job.names.index(event.check), len(job.names))
                            log.debug("Checking %s", event.check, extra={"progress": progress})
                        step = event
                    case CheckResult():
                        results.append(event)
                        step = None
        ending = ChildFailed(0, worker.output())  # a failure only if it exited inside a check
    except ChildFailed as failure:
        ending = failure
    if ready is None or not (step or results):
        raise KernelgenError("The checks couldn't start.", ending.last_lines(8))
    if step:
        results.append(CheckResult(step.check, "failed", _describe_death(job, step, ending)))
    return ready, results


def _describe_death(job: Job, step: Step, death: ChildFailed) -> str:
    if death.timed_out:
        what = f"{_OUT_OF_TIME} of {job.timeout:g} s."
        cause = "a loop that never ends. If it is only slow, raise --timeout."
    else:
        code = death.exit_code
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        what = f"The process died ({how})."
        cause = "an access out of bounds, an abort, or no memory left."
    # faulthandler prints the innermost frame first.
    frames = re.findall(r'^  File "(.*)", line (\d+) in ', death.output, re.M)
    place = in_package(job.package, [(file, int(line)) for file, line in frames])
    lines = [step.case, what, place and f"At {place}", f"Likely cause: {cause}"]
    return "\n".join(filter(None, lines))
