from typing import Annotated

import typer

import kernelgen

from .shell import Folder, on_project


def build(
    folder: Folder = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SM",
            help="Compile CUDA for these GPUs only, such as sm_90. Default: those in build.toml.",
        ),
    ] = None,
) -> None:
    """Turn a project's sources into loadable variants under build/."""
    built = on_project(lambda project: kernelgen.build(project, arch=arch or None), folder)
    for variant in built.variants:
        typer.echo(built.root / "build" / variant)
