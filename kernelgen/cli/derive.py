from functools import partial
from typing import Annotated

import typer

import kernelgen

from ..core.commands import command, short_path
from .shell import Folder, on_project
from .writing import DryRun


def derive(
    folder: Folder = None,
    op: Annotated[
        str | None, typer.Option(metavar="NAME", help="One op's folder. Default: every own op.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite a kernel that you have edited.")
    ] = False,
    dry_run: DryRun = False,
) -> None:
    """Write an op's Triton kernels again, from its reference.py."""
    derived = on_project(partial(kernelgen.derive, op=op, force=force, dry_run=dry_run), folder)
    for name, reason in derived.kept.items():
        typer.echo(f"{name} stays as it is: {reason}.")
    if not derived.written:
        if not derived.kept:
            typer.echo("The kernels are those of their references already.")
        return
    for name in derived.written:
        typer.echo(f"{'Would write' if dry_run else 'Wrote'} {short_path(derived.root / name)}")
    for name in derived.new_arguments:
        typer.echo(f"The arguments of {name} have changed, so adapt its call in layers.py.")
    check = command("check", derived.root, *derived.model_options)
    typer.echo(f"The kernels reproduce the reference. To compare with the model: {check}")
