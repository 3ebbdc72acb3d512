import shlex

import typer

import kernelgen

from .check import show_report
from .shell import ModelArgument, TrustRemoteCode
from .writing import Out, short_path


def optimize(
    model: ModelArgument, out: Out = None, trust_remote_code: TrustRemoteCode = False
) -> None:
    """Write, check and time one package with every kernel that fits a model."""
    from ..benchmark.table import table

    result = kernelgen.optimize(model, out=out, trust_remote_code=trust_remote_code)
    folder = short_path(result.root)
    show_report(result.report)
    if result.speed:
        typer.echo(f"\n{table(result.speed)}")
    elif result.report.ok:
        typer.echo("There is no GPU, so nothing was timed. On one, run: kernelgen bench")
    for layer, reason in result.dropped.items():
        typer.echo(f"Left out {layer}: {reason}")
    typer.echo(f"\nWrote {', '.join(result.layers)} to {folder}")
    if not result.ok:
        raise typer.Exit(1)
    typer.echo(f"\nPublish it:\n\n  kernelgen push OWNER/REPO {shlex.quote(folder)}")
    typer.echo(f"\nThen load it:\n\n{result.snippet}")
