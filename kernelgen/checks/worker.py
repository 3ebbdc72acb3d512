"""The child's side: import everything once, then run each job that arrives on stdin.

Without a GPU each job runs in a fork, so that a crash doesn't cost the imports again. CUDA doesn't
survive a fork, so with a GPU the process runs one job itself.
"""

import faulthandler
import gc
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import BinaryIO, NoReturn

from ..errors import KernelgenError
from .job import Ended, Job, Raised, Ready, Step

Send = Callable[[object], None]


def main(scratch: Path) -> None:
    jobs, send = _take_over_pipes()
    faulthandler.enable()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool costs more than it saves
    gc.disable()  # the imports make millions of objects, and no garbage
    gpu = import_module("torch").cuda.is_available()
    os.environ["TRITON_INTERPRET"] = "0" if gpu else "1"  # read when Triton is imported
    import_module(".runner", __package__)
    gc.freeze()
    gc.enable()

    while True:
        try:
            job = pickle.load(jobs)
        except EOFError:
            return
        if gpu or sys.platform != "linux" or not (pid := os.fork()):
            _run_and_exit(job, scratch, send)
        send(Ended(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _take_over_pipes() -> tuple[BinaryIO, Send]:
    """Keep the pipes to ourselves, so that a kernel's `print` can't break the protocol."""
    jobs, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(event: object) -> None:
        pickle.dump(event, events)
        events.flush()

    return jobs, send


def _run_and_exit(job: Job, scratch: Path, send: Send) -> NoReturn:
    try:
        _run(job, scratch, send)
    except KernelgenError as error:
        send(Raised(error.message, error.fix, error.exit_code))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run(job: Job, scratch: Path, send: Send) -> None:
    from ..model import project_model
    from .harness import machine
    from .runner import results

    os.chdir(job.folder)
    machine.require_working_interpreter()
    source = project_model(job.package.project, job.model, trust_remote_code=job.trust_remote_code)
    send(Ready(source.name, machine.describe(), machine.versions()))
    on_step = partial(_announce, send, job.timeout)
    for result in results(job.package, source, job.names, job.options, on_step, scratch):
        faulthandler.cancel_dump_traceback_later()
        send(result)
        if result.status == "failed" and not machine.is_healthy():
            return  # the parent starts another process for the rest


def _announce(send: Send, timeout: float, step: Step, timed: bool) -> None:
    send(step)
    faulthandler.cancel_dump_traceback_later()
    if timed:  # this watchdog is a C thread, so it fires whatever the kernel is stuck in
        faulthandler.dump_traceback_later(timeout, exit=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
