"""What `tune` works on, and what passes between it and the process that holds the GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..core.project import Project

Entry = dict[str, Any]  # of a table: see `card_table.py` in a package


@dataclass(frozen=True)
class Workload:
    """Any named call into a package, with the result that it should give."""

    name: str
    start: Callable[[], Callable[[], Any]]  # gives a call to repeat. Its first result is checked
    exact: Callable[[], Any]  # the same tensors, from the original code in a wider dtype
    in_a_graph: bool = False
    first: Any = None  # out of a graph, the clock starts when this module is called


class Trial(NamedTuple):
    rule: str
    answer: str  # in JSON


# This tries many candidates at once. If it crashes, each is compiled in its own trial.
COMPILING_AHEAD = Trial("", "")


@dataclass(frozen=True)
class Table:
    path: str  # in the package
    card: str
    code: str
    rules: dict[str, list[Entry]]


@dataclass(frozen=True)
class Timed:
    """A workload's time on the device in seconds, with the rules and with the table."""

    name: str
    by_rules: float | None = None
    by_table: float | None = None
    failure: str = ""


@dataclass(frozen=True)
class Tuned:
    card: str
    table: Path | None  # None if nothing was decided
    workloads: tuple[Timed, ...]
    faster: int  # the entries of the table that replace a rule's answer
    finished: bool  # False if the budget ran out first


@dataclass
class Job:
    project: Project
    model: str | None = None
    trust_remote_code: bool = False
    # In place of the GPU's `Stopwatch`, and of the project's own workloads.
    stopwatch: Callable[[], Any] | None = None
    workloads: Callable[..., Any] | None = None
    # How far it has come, so that a new process can go on after a crash.
    table: Table | None = None
    done: dict[str, Timed] = field(default_factory=dict)
    crashed: set[Trial] = field(default_factory=set)


class OutOfTime(Exception):
    """The budget is spent."""
