"""The parent's side: start a worker, collect its results, and carry on after it dies."""

import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from ..errors import KernelgenError, UsageError
from .job import Ended, Job, Raised, Ready, Step
from .places import in_package
from .report import CheckResult, Report

log = logging.getLogger(__name__)

MOST_HANGS = 3  # a kernel that hangs does so in every check
_OUT_OF_TIME = "No answer within the time limit"

_kept: ContextVar["Worker | None"] = ContextVar("worker", default=None)


def python_command(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a child that imports exactly what this process would."""
    paths = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
    return [sys.executable, "-P", "-m", module], environment


class Worker:
    """A process that has paid for the imports. It is started again whenever it is gone."""

    def __init__(self) -> None:
        self._process: Any = None
        self._scratch = tempfile.TemporaryDirectory(prefix="kernelgen-check-")
        self._output = Path(self._scratch.name, "output")

    def run(self, job: Job) -> Iterator[object]:
        """Everything that the worker says about `job`, up to and including `Ended`."""
        self._output.write_bytes(b"")
        if self._process is None:
            self._start()
        event = None
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            while not isinstance(event, Ended):
                yield (event := pickle.load(self._process.stdout))
        except (EOFError, BrokenPipeError):
            yield Ended(self._process.wait())
        finally:
            if not isinstance(event, Ended):
                self._stop()

    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def close(self) -> None:
        self._stop()
        self._scratch.cleanup()

    def _start(self) -> None:
        command, environment = python_command(f"{__package__}.worker")
        with self._output.open("ab") as output:
            self._process = subprocess.Popen(
                [*command, self._scratch.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
            )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(BrokenPipeError), process:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()


@contextmanager
def warm_worker() -> Iterator[Worker]:
    """Let every `check` in the block share one worker. Each job still gets a fresh fork of it."""
    if kept := _kept.get():
        yield kept
        return
    with closing(Worker()) as worker:
        token = _kept.set(worker)
        try:
            yield worker
        finally:
            _kept.reset(token)


def supervise(job: Job) -> Report:
    results: list[CheckResult] = []
    log.info("Starting the checks")
    with warm_worker() as worker:
        while len(results) < len(job.names):
            ready, more = _attempt(worker, replace(job, names=job.names[len(results) :]))
            results += more
            if sum(_OUT_OF_TIME in result.detail for result in results) >= MOST_HANGS:
                why = f"{MOST_HANGS} checks have already run out of time."
                results += [CheckResult(name, "skipped", why) for name in job.names[len(results) :]]
    return Report(tuple(results), ready.model, ready.hardware, ready.versions)


def _attempt(worker: Worker, job: Job) -> tuple[Ready, list[CheckResult]]:
    """The results of one worker process: at least one, since its death is a result."""
    results, ready, step, raised, exit_code = [], None, None, None, 0
    for event in worker.run(job):
        match event:
            case Ready():
                ready = event
            case Step():
                if step is None:
                    log.info("Checking %s", event.check)
                step = event
            case CheckResult():
                results.append(event)
                step = None
            case Raised():
                raised = event
            case Ended():
                exit_code = event.exit_code
    if raised:
        kind = UsageError if raised.exit_code == UsageError.exit_code else KernelgenError
        raise kind(raised.message, raised.fix)
    if ready is None or not (step or results):
        last_lines = worker.output().strip().splitlines()[-8:]
        raise KernelgenError("The checks couldn't start.", "\n".join(last_lines))
    if step:
        detail = _death(job, step, exit_code, worker.output())
        results.append(CheckResult(step.check, "failed", detail))
    return ready, results


def _death(job: Job, step: Step, exit_code: int, output: str) -> str:
    if re.search(r"^Timeout \(.*\)!$", output, re.M):
        what = f"{_OUT_OF_TIME} of {job.timeout:g} s."
        cause = "a loop that never ends. If it is only slow, raise --timeout."
    else:
        how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        what = f"The process died ({how})."
        cause = "an access out of bounds, an abort, or no memory left."
    # faulthandler's stack, innermost first.
    frames = re.findall(r'^  File "(.*)", line (\d+) in ', output, re.M)
    place = in_package(job.package, [(file, int(line)) for file, line in frames])
    lines = [step.case, what, place and f"At {place}", f"Likely cause: {cause}"]
    return "\n".join(filter(None, lines))
