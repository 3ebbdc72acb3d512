from typing import Annotated

import typer

import kernelgen

from . import writing
from .shell import Inputs, Model, TrustRemoteCode


def fuse(
    selectors: Annotated[
        list[str],
        typer.Argument(metavar="CLASS:PATH...", help="Two or more siblings, such as 'MLP:*.mlp'."),
    ],
    name: Annotated[str | None, typer.Option(help="The project's name.")] = None,
    model: Model = None,
    inputs: Inputs = None,
    backend: writing.Backend = None,
    out: writing.Out = None,
    keep_projections: writing.KeepProjections = False,
    description: writing.Description = "",
    author: writing.Author = "",
    license: writing.License = "Apache-2.0",
    template: writing.Template = None,
    dry_run: writing.DryRun = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write one kernel for a chain of sibling modules."""
    written = kernelgen.fuse(
        selectors,
        name=name,
        model=model,
        inputs=inputs,
        backend=backend,
        out=out,
        keep_projections=keep_projections,
        description=description,
        author=author,
        license=license,
        template=template,
        dry_run=dry_run,
        trust_remote_code=trust_remote_code,
    )
    writing.show_written(written)
