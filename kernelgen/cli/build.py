import typer

import kernelgen

from .shell import Folder, on_project


def build(folder: Folder = None) -> None:
    """Turn a project's sources into loadable variants under build/."""
    built = on_project(kernelgen.build, folder)
    for variant in built.variants:
        typer.echo(built.root / "build" / variant)
