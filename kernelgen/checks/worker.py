"""What runs in the check worker, the child process that imports torch and the package."""

import faulthandler
import os
from functools import partial
from importlib import import_module
from pathlib import Path

from ..core.processes import Send, set_time_limit
from .catalog import COMPILING
from .job import Job, Ready, Step


def warm_up(*, interpret: bool = True) -> bool:
    """Do the slow imports. True if jobs can run in forks, which CUDA doesn't survive."""
    faulthandler.enable()  # a crash prints its stack, which names the package's line
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Starting Inductor's pool of workers takes longer than compiling these small graphs.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    gpu = import_module("torch").cuda.is_available()
    os.environ["TRITON_INTERPRET"] = str(int(interpret and not gpu))  # read at Triton's import
    import_module(".runner", __package__)
    return not gpu


def warm_up_to_compile() -> bool:
    """For a worker that sees no GPU, and leaves Triton's compiler on."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return warm_up(interpret=False)


def warm_up_fully() -> bool:
    """The same with the imports that only `compile` needs, for a worker with time to spare."""
    forks = warm_up()
    from ..compat.torch import import_compiler

    import_compiler()
    return forks


def run_job(send: Send, job: Job, scratch: Path) -> None:
    """Send `Ready`, then for each check a `Step` before each case, and its `CheckResult`."""
    from ..model import project_model
    from ..model.original import Originals
    from .harness import machine
    from .runner import results

    # Two workers run side by side, and threads that spin for a busy core are slower than none.
    torch = import_module("torch")
    torch.set_num_threads(1 if COMPILING in job.names else max(1, torch.get_num_threads() - 1))
    os.chdir(job.folder)
    package, trust = job.package, job.trust_remote_code
    source = (
        project_model(package.project, job.model, trust_remote_code=trust)
        if package.has_model
        else Originals(", ".join(str(use.key) for use in package.uses))
    )
    send(Ready(source.name, machine.describe(), machine.versions()))
    on_step = partial(_announce, send, job.timeout)
    for result in results(job.package, source, job.names, job.options, on_step, scratch):
        set_time_limit(None)
        send(result)
        if result.status == "failed" and not machine.is_healthy():
            return  # the parent starts another process for the remaining checks


def _announce(send: Send, timeout: float, step: Step, timed: bool) -> None:
    set_time_limit(None)  # sending waits while the parent reads the other worker
    send(step)
    set_time_limit(timeout if timed else None)
