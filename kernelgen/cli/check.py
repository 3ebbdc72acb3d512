import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kernelgen

from ..core.errors import UsageError
from ..core.project import find_project, warn_of_fixes
from .progress import progress_bar
from .shell import Json, Model, TrustRemoteCode, Uses, on_project

if TYPE_CHECKING:
    from ..checks import CheckResult, Report

NEEDS_GPU = "It needs a GPU"
_COLOURS = {"passed": "green", "failed": "red", "skipped": "yellow"}


def check(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[DIR | OWNER/REPO]",
            help="A project, a folder with build/<variant>/, or a kernel on the Hub.",
        ),
    ] = None,
    model: Model = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this check, or this group: package, model, layer."),
    ] = None,
    with_: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME", help="Add a check that doesn't run by default."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Use true sizes and Inductor, even without a GPU.")
    ] = False,
    use: Uses = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="Seconds for one case. Default: 120, or 3600 with --full."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the weights and the inputs.")] = 0,
    trust_remote_code: TrustRemoteCode = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show what each passed check covered.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Prove a package against the stock model."""
    run = partial(
        kernelgen.check,
        model=model,
        only=only or (),
        with_=with_ or (),
        full=full,
        use=use or (),
        timeout=timeout,
        seed=seed,
        trust_remote_code=trust_remote_code,
    )
    report = on_project(partial(_check_and_warn, run), target)
    if as_json:
        typer.echo(report.to_json())
    else:
        show_report(report, verbose=verbose)
    raise typer.Exit(0 if report.ok else 1)


def _check_and_warn(run: Callable[[Any], "Report"], target: Any) -> "Report":
    with progress_bar():
        report = run(target)
    with suppress(UsageError):  # the target may be a build or a Hub repo
        warn_of_fixes(find_project(target))
    return report


def show_report(report: "Report", *, verbose: bool) -> None:
    _show_results(report.checks if verbose else _briefly(report))
    counts = {status: len(report.with_status(status)) for status in _COLOURS}  # type: ignore[arg-type]
    totals = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    typer.echo(f"{totals}, for {report.model} on {report.hardware}.")
    if counts["passed"] and not verbose:
        typer.echo("--verbose shows what the passed checks covered.")
    for label, status in (("Not run, so not proven", "skipped"), ("Failed", "failed")):
        if names := [result.name for result in report.checks if result.status == status]:
            typer.echo(f"{label}: {', '.join(names)}.")


def _briefly(report: "Report") -> list["CheckResult"]:
    """One row for each reason. Failures come last, so that they stay on the screen."""
    rows = []
    for first, *others in by_reason(
        [*report.with_status("skipped"), *report.with_status("failed")]
    ):
        also = f"\nSo too: {', '.join(other.name for other in others)}." * bool(others)
        rows.append(replace(first, detail=first.detail + also))
    return rows


def by_reason(results: Iterable["CheckResult"]) -> list[list["CheckResult"]]:
    """Group the results that give the same reason, since one fault often fails many checks."""
    same: dict[tuple[str, ...], list[CheckResult]] = {}
    for result in results:
        if result.detail.startswith(NEEDS_GPU):
            result = replace(result, detail=f"{NEEDS_GPU}.")
        lines = [line for line in result.detail.splitlines() if not line.startswith("Replay: ")]
        has_case = result.status == "failed" and len(lines) > 2  # line one names the case
        same.setdefault((result.status, *lines[has_case:]), []).append(result)
    return list(same.values())


def _show_results(results: Sequence["CheckResult"]) -> None:
    if not results:
        return
    width = max(len(result.name) for result in results)
    indent = " " * (len("skipped") + width + 4)
    for result in results:
        status = typer.style(f"{result.status:7}", fg=_COLOURS[result.status])
        typer.echo(
            f"{status}  {result.name:{width}}  {textwrap.indent(result.detail, indent).lstrip()}"
        )
    typer.echo()
