"""The parent's side of `check`: start a worker, collect its results, and go on if it dies."""

import logging
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from ..core.errors import KernelgenError
from ..core.processes import Child, ChildFailed
from .job import Job, Ready, Step
from .places import in_package
from .report import CheckResult, Report
from .worker import run_job, warm_up, warm_up_fully

log = logging.getLogger(__name__)

MOST_HANGS = 3  # a kernel that hangs usually hangs in every check
_OUT_OF_TIME = "No answer within the time limit"

_shared_worker: ContextVar[Child | None] = ContextVar("worker", default=None)


@contextmanager
def warm_worker(*, fully: bool = True) -> Iterator[Child]:
    """Let every `check` in the block share one worker's imports. Each runs in a fresh fork."""
    if shared := _shared_worker.get():
        yield shared
        return
    with closing(Child(warm_up=warm_up_fully if fully else warm_up)) as worker:
        token = _shared_worker.set(worker)
        try:
            yield worker
        finally:
            _shared_worker.reset(token)


def supervise(job: Job) -> Report:
    results: list[CheckResult] = []
    log.info("Running %d check%s", len(job.names), "s" * (len(job.names) > 1))
    # The scratch folder is made here, because a worker that crashes can't clean up.
    with (
        tempfile.TemporaryDirectory(prefix="kernelgen-check-") as scratch,
        warm_worker(fully=False) as worker,
    ):
        while len(results) < len(job.names):
            rest = replace(job, names=job.names[len(results) :])
            ready, more = _attempt(worker, rest, Path(scratch), job.names)
            results += more
            if sum(_OUT_OF_TIME in result.detail for result in results) >= MOST_HANGS:
                why = f"{MOST_HANGS} checks have already run out of time."
                results += [CheckResult(name, "skipped", why) for name in job.names[len(results) :]]
    return Report(tuple(results), ready.model, ready.hardware, ready.versions)


def _attempt(
    worker: Child, job: Job, scratch: Path, all_names: tuple[str, ...]
) -> tuple[Ready, list[CheckResult]]:
    """The results of one worker process. If it dies, the check that was running fails."""
    results, ready, step = [], None, None
    try:
        with closing(worker.stream(run_job, job, scratch)) as events:
            for event in events:
                match event:
                    case Ready():
                        ready = event
                    case Step():
                        if step is None:
                            progress = (all_names.index(event.check), len(all_names))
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
