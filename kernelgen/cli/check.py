import textwrap
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import kernelgen

from .shell import Json, Model, TrustRemoteCode, on_project

if TYPE_CHECKING:
    from ..checks import Report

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
    use: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=Class", help="The mapping, where the card shows none."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="Seconds for one case. Default: 120, or 3600 with --full."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the weights and the inputs.")] = 0,
    trust_remote_code: TrustRemoteCode = False,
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
    report = on_project(run, target)
    if as_json:
        typer.echo(report.to_json())
    else:
        show_report(report)
    raise typer.Exit(0 if report.ok else 1)


def show_report(report: "Report") -> None:
    width = max(len(result.name) for result in report.checks)
    indent = " " * (len("skipped") + width + 4)
    for result in report.checks:
        status = typer.style(f"{result.status:7}", fg=_COLOURS[result.status])
        typer.echo(
            f"{status}  {result.name:{width}}  {textwrap.indent(result.detail, indent).lstrip()}"
        )

    counts = {status: len(report.with_status(status)) for status in _COLOURS}  # type: ignore[arg-type]
    totals = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    typer.echo(f"\n{totals}, for {report.model} on {report.hardware}.")
    for label, status in (("Not run, so not proven", "skipped"), ("Failed", "failed")):
        if names := [result.name for result in report.checks if result.status == status]:
            typer.echo(f"{label}: {', '.join(names)}.")
