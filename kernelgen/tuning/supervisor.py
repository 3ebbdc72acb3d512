"""Keeping each result as it comes, while a process that may crash does the search."""

import json
import logging
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from ..builder import build_into, refresh
from ..builder.variant import read_sources
from ..core.card import read_uses
from ..core.errors import KernelgenError
from ..core.files import write_files
from ..core.processes import Child, ChildFailed, Send
from ..core.project import Project, read_text
from ..loading.package import Package
from .job import COMPILING_AHEAD, Entry, Job, Table, Timed, Trial, Tuned

log = logging.getLogger(__name__)


def supervise(job: Job, budget: float) -> Tuned:
    project, watch = job.project, _Watch(job, budget)
    with tempfile.TemporaryDirectory() as scratch, closing(Child()) as child:
        # A build of its own, which stays as it is while the table grows.
        root, card = build_into(project, Path(scratch)).root, read_text(project.card)
        package = Package(root, read_uses(card), card, project)
        while watch.finished is None:
            watch.follow(child, package)
    table = job.table
    assert table is not None
    if table.rules:
        refresh(project)
        if table.path not in read_sources(project):
            log.warning("The build leaves out %s: see .gitignore, and `pyext`.", table.path)
    faster = sum("use" in entry for entries in table.rules.values() for entry in entries)
    path = project.sources / table.path if table.rules else None
    return Tuned(table.card, path, tuple(job.done.values()), faster, watch.finished)


class _Watch:
    def __init__(self, job: Job, budget: float) -> None:
        self.job, self.budget, self.start = job, budget, time.time()
        self.finished: bool | None = None
        self.workload: str | None = None
        self.trial: Trial | None = None

    def follow(self, child: Child, package: Package) -> None:
        """Until the process ends. If it crashes, the next one leaves out what it was doing."""
        job, deadline = self.job, self.start + self.budget
        self.workload = self.trial = None
        try:
            for kind, *values in child.stream(_search, job, package, deadline):
                getattr(self, f"on_{kind}")(*values)
        except ChildFailed as crash:
            if job.table is not None and time.time() > deadline:
                self.finished = False
            elif self.trial is not None:
                job.crashed.add(self.trial)
                if self.trial != COMPILING_AHEAD:
                    log.warning("Leaving out a setting of %s that crashed: %s", *self.trial)
            elif self.workload is not None:
                self.on_timed(Timed(self.workload, failure=_cause(crash)))
            elif job.done:  # it was loading the model in another format, say
                self.on_timed(Timed("the rest", failure=_cause(crash)))
                self.finished = True
            else:
                raise KernelgenError(
                    f"The model doesn't load with the kernels ({_cause(crash)}).",
                    "`kernelgen check` may say why.",
                ) from crash

    def on_table(self, table: Table) -> None:
        self.job.table = table
        log.info("Tuning on the %s, for up to %g s", table.card, self.budget)

    def on_workload(self, name: str) -> None:
        self.workload, self.trial = name, None

    def on_trial(self, trial: Trial | None) -> None:
        self.trial = trial

    def on_step(self, text: str) -> None:
        progress = min(time.time() - self.start, self.budget), self.budget
        log.debug("%s", text, extra={"progress": progress})

    def on_entry(self, rule: str, entry: Entry) -> None:
        assert self.job.table is not None
        self.job.table.rules.setdefault(rule, []).append(entry)
        _save(self.job.project, self.job.table)

    def on_timed(self, timed: Timed) -> None:
        self.job.done[timed.name], self.workload = timed, None
        seconds = time.time() - self.start
        progress = {"progress": (min(seconds, self.budget), self.budget)}
        log.info("[%3.0f s] %s", seconds, timed.name, extra=progress)

    def on_end(self, finished: bool) -> None:
        self.finished = finished


def _cause(crash: ChildFailed) -> str:
    errors = re.findall(r"^[\w.]+(?:Error|Exception): .*", crash.output, re.M)
    ending = "it hung" if crash.timed_out else f"it crashed with exit code {crash.exit_code}"
    return errors[-1][:300] if errors else ending


def _search(send: Send, *arguments: Any) -> None:
    from .worker import work

    work(send, *arguments)


def _save(project: Project, table: Table) -> None:
    """As JSON with an entry on each line, in order of their arguments."""

    def lines(entries: list[Entry]) -> str:
        texts = sorted(map(json.dumps, entries), key=_numbers_in_order)
        return ",\n".join(f"   {text}" for text in texts)

    rules = ",\n".join(
        f"  {json.dumps(name)}: [\n{lines(entries)}\n  ]"
        for name, entries in sorted(table.rules.items())
    )
    head = f' "card": {json.dumps(table.card)},\n "code": "{table.code}"'
    path = project.sources / table.path
    name = path.relative_to(project.root).as_posix()
    text = f'{{\n{head},\n "rules": {{\n{rules}\n }}\n}}\n'
    before = {name: path.read_bytes()} if path.is_file() else {}
    write_files(project.root, {name: text.encode()}, before)


def _numbers_in_order(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text)
