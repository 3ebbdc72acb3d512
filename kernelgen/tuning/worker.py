"""The process that holds the GPU: it takes the workloads in turn, until the time is up."""

import logging
import os
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

from ..core.errors import one_line
from ..core.processes import Send, set_time_limit
from ..loading.package import Package
from .job import Job, OutOfTime, Table, Timed
from .stopwatch import find_stopwatch

GRACE = 20  # seconds past the deadline, for what can't be interrupted
LONGEST_TRIAL = 60  # seconds, after which a setting is taken to hang


def work(send: Send, job: Job, package: Package, deadline: float) -> None:
    stopwatch = (job.stopwatch or find_stopwatch)()  # before the slow imports

    from ..loading.patching import import_without_bytecode
    from .compilers import Compilers
    from .examples import example_workloads
    from .search import Search
    from .steering import Steering
    from .workloads import model_workloads

    logging.disable(logging.WARNING)
    module = import_without_bytecode(package)
    tables = import_module(f"{module.__name__}._support.card_table")
    if (table := job.table) is None:
        path = tables.table_path(device := stopwatch.device.index)
        name = path.relative_to(tables.PACKAGE).as_posix()
        table = Table(name, tables.card_name(device), tables.code_digest(), tables.read_table(path))
        send(("table", table))

    def step(text: str, longest: float = LONGEST_TRIAL) -> None:
        if (left := deadline - time.time()) <= 0:
            raise OutOfTime
        set_time_limit(min(longest, left + GRACE))
        send(("step", text))

    folder = Path(os.fspath(module.__file__)).parent
    own = model_workloads if job.project.has_model else example_workloads
    steering = Steering(module.__name__, table.rules)
    with closing(Compilers(module.__name__, folder)) as compilers:
        search = Search(steering, compilers, stopwatch, job.crashed, send, step)
        try:
            step("Building the model", float("inf"))
            for workload in (job.workloads or own)(job, package, stopwatch):
                if workload.name not in job.done:
                    send(("workload", workload.name))
                    try:
                        timed = search.tune(workload)
                    except OutOfTime:
                        raise
                    except Exception as error:  # such as too little memory. The others may work
                        stopwatch.wait()  # if that fails too, a new process has to take over
                        timed = Timed(workload.name, failure=one_line(error))
                    send(("timed", timed))
                step("Building the model", float("inf"))
        except OutOfTime:
            send(("end", False))
        else:
            send(("end", True))
