import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import kernelgen

from ..core.commands import short_path
from .progress import progress_bar
from .shell import Folder, Json, Model, TrustRemoteCode, on_project

if TYPE_CHECKING:
    from ..tuning import Timed, Tuned


def tune(
    folder: Folder = None,
    budget: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="Stop after this long. Another run goes on from there."
        ),
    ] = 240,
    model: Model = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Find the fastest launch settings on this GPU, and keep them in a table for its card."""

    def run(project: str) -> "Tuned":
        with progress_bar():
            return kernelgen.tune(
                project, budget=budget, model=model, trust_remote_code=trust_remote_code
            )

    tuned = on_project(run, folder)
    typer.echo(json.dumps(asdict(tuned), indent=2, default=str) if as_json else _report(tuned))
    if tuned.workloads and all(timed.failure for timed in tuned.workloads):
        raise typer.Exit(1)


def _report(tuned: "Tuned") -> str:
    width = max((len(timed.name) for timed in tuned.workloads), default=0)
    lines = [f"{timed.name:{width}}  {_outcome(timed)}" for timed in tuned.workloads]
    if tuned.table:
        settings = f"{tuned.faster} faster setting{'s' * (tuned.faster != 1)}"
        lines.append(f"{short_path(tuned.table)} has {settings} for the {tuned.card}.")
    elif tuned.finished:
        lines.append("No launch setting could be tuned, so there is no table.")
    if not tuned.finished:
        lines.append("The budget ran out. Run it again to go on, or raise --budget.")
    return "\n".join(lines)


def _outcome(timed: "Timed") -> str:
    if timed.by_rules is None or timed.by_table is None:
        return f"not tuned: {timed.failure}"
    before, after = timed.by_rules * 1e6, timed.by_table * 1e6
    return f"{before:6.0f} µs by the rules, {after:6.0f} by the table: {before / after:.2f}x"
