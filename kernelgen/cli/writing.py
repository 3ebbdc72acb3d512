"""Options and output shared by the commands that write a project."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.commands import command, short_path

if TYPE_CHECKING:
    from ..scaffold import Written

_CARD = "For a new project"

Backend = Annotated[
    str | None, typer.Option(metavar="triton|cuda", help="The kernels' language. Default: triton.")
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The project's folder: a new one, or one to add to."),
]
KeepProjections = Annotated[
    bool,
    typer.Option("--keep-projections", help="Keep gate and up as two layers, for LoRA."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List the files, and write none.")]
Description = Annotated[str, typer.Option(help="For the card.", rich_help_panel=_CARD)]
Author = Annotated[str, typer.Option(help="For the card.", rich_help_panel=_CARD)]
License = Annotated[str, typer.Option(help="An SPDX id.", rich_help_panel=_CARD)]
Template = Annotated[
    str | None,
    typer.Option(
        metavar="PATH_OR_URL",
        help="A cookiecutter template to lay over the built-in one.",
        rich_help_panel=_CARD,
    ),
]


def show_written(written: "Written") -> None:
    folder = short_path(written.root)
    layers = ", ".join(written.layers)
    if written.dry_run:
        typer.echo(f"Would write {layers} to {folder}:")
        for verb, names in (("create", written.created), ("change", written.changed)):
            for name in names:
                typer.echo(f"  {verb} {name}")
        return
    typer.echo(f"{'Added' if written.changed else 'Wrote'} {layers} to {folder}")
    typer.echo(f"  {Path(folder, 'README.md')} says which file to edit.")
    project = folder, *written.model_options
    typer.echo(f"  Next: {command('check', *project)}")
    typer.echo(f"  Then: {command('push', 'OWNER/REPO', *project)}")
