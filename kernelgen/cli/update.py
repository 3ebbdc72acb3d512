from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

import kernelgen

from ..core.commands import command, short_path
from .shell import Folder, TrustRemoteCode, on_project

if TYPE_CHECKING:
    from ..workflows.update import Updated


def update(
    folder: Folder = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The model's folder, if it has code of its own there."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the diff, and write nothing.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Bring a project up to today's templates, keeping your edits."""
    run = partial(
        kernelgen.update, model=model, dry_run=dry_run, trust_remote_code=trust_remote_code
    )
    updated = on_project(run, folder)
    if dry_run and updated.diff:
        typer.echo(updated.diff)
    _show_files(updated)
    _show_verdict(updated)
    raise typer.Exit(0 if updated.ok else 1)


def _show_files(updated: "Updated") -> None:
    groups = {
        "new": updated.created,
        "changed": [name for name in updated.changed if name not in updated.conflicts],
        "moved": [f"{old} -> {new}" for old, new in updated.moved.items()],
        "removed": updated.removed,
        "kept": [f"{name}: not updated, as you edited or import it" for name in updated.kept],
        "conflict": updated.conflicts,
    }
    folder = updated.root.name if (path := short_path(updated.root)) == "." else path
    if not any(groups.values()):
        typer.echo(f"{folder} is up to date.")
        return
    typer.echo(f"{'Would update' if updated.dry_run else 'Updated'} {folder}:")
    for label, names in groups.items():
        for name in names:
            typer.secho(f"  {label:9}{name}", fg="red" if label == "conflict" else None)


def _show_verdict(updated: "Updated") -> None:
    project = short_path(updated.root), *updated.model_options
    if updated.conflicts and updated.dry_run:
        typer.echo("The update would mark those conflicts for you to resolve.")
    elif updated.conflicts:
        typer.echo(
            f"Resolve each <<<<<<< mark, then prove the result: {command('update', *project)}"
        )
    elif updated.fault:
        typer.echo(f"Your edits don't work with the new code: {updated.fault}.")
        typer.echo(f"Adapt them, with the help of: {command('check', *project)}")
    elif updated.same_version:
        typer.echo("It reproduces the model's twin, and can be pushed to the same version.")
    else:
        typer.echo("It reproduces the model's twin, but has to be pushed as a new version:")
        for reason in updated.breaks:
            typer.echo(f"  {reason}")
