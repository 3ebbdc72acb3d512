"""Searching for a project's fastest launch settings. Importing this doesn't import torch."""

import math

from ..core.commands import command
from ..core.errors import UsageError
from ..core.origin import refuse_a_model
from ..core.project import Project, StrPath, find_project
from .job import Job, Timed, Tuned
from .supervisor import supervise

__all__ = ["BUDGET", "Timed", "Tuned", "tune"]

BUDGET = 240  # seconds


def tune(
    project: StrPath | None = None,
    *,
    budget: float = BUDGET,
    model: str | None = None,
    trust_remote_code: bool = False,
) -> Tuned:
    """Time other launch settings on this GPU, and keep the faster ones in a table for its card.

    It stops after `budget` seconds, and another call goes on from there.
    """
    if not 0 < budget < math.inf:
        raise UsageError(f"The budget is {budget:g} seconds.", f"Give a time, such as {BUDGET}.")
    found = find_project(project)
    refuse_a_model(found, model)
    _require_rules(found)
    return supervise(Job(found, model, trust_remote_code), budget)


def _require_rules(project: Project) -> None:
    if project.backend == "cuda":
        raise UsageError(
            f"{project.name} is a CUDA project, so there is nothing to tune.",
            "Its launch settings are in csrc/, and `kernelgen bench` times a change to them.",
        )
    if not (project.sources / "_support" / "card_table.py").is_file():
        raise UsageError(
            f"{project.name} has no launch settings that can be tuned.",
            f"If an older kernelgen wrote it, run `{command('update', project.root)}`.",
        )
