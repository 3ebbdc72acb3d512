from typing import Annotated

import typer

import kernelgen

from ..recipes.catalog import recipes
from . import writing
from .shell import Inputs, Model, Quantized, TrustRemoteCode


def _list_recipes(asked: bool) -> None:
    if asked:
        for recipe in recipes():
            name = f"({recipe.name})" if recipe.last_resort else recipe.name
            typer.echo(f"{recipe.command:<5}{name:<16}{recipe.summary}")
        raise typer.Exit


def new(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A recipe, or your own name for a kernel.")
    ],
    replaces: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The model's class to replace.")
    ] = None,
    from_: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE.py:OBJECT",
            help="A class or a function of yours, with no model. Also package.module:OBJECT.",
        ),
    ] = None,
    example: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py", help="Defines get_init_inputs() and get_inputs(), for --from."
        ),
    ] = None,
    model: Model = None,
    inputs: Inputs = None,
    backend: writing.Backend = None,
    out: writing.Out = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a parameter or a child.")
    ] = None,
    merge: Annotated[
        list[str] | None, typer.Option(metavar="A,B=AB", help="Merge linear layers into one.")
    ] = None,
    stateless: Annotated[bool, typer.Option("--stateless", help="Write no Layout.")] = False,
    blank: Annotated[
        bool, typer.Option("--blank", help="Derive nothing: leave the kernel for you to write.")
    ] = False,
    keep_projections: writing.KeepProjections = False,
    quantized: Quantized = None,
    description: writing.Description = "",
    author: writing.Author = "",
    license: writing.License = "Apache-2.0",
    template: writing.Template = None,
    dry_run: writing.DryRun = False,
    trust_remote_code: TrustRemoteCode = False,
    list_recipes: Annotated[
        bool,
        typer.Option("--list", help="Show the recipes.", callback=_list_recipes, is_eager=True),
    ] = False,
) -> None:
    """Write a kernel for one class of a model, or for a class or a function of your own."""
    written = kernelgen.new(
        name,
        replaces=replaces,
        from_=from_,
        example=example,
        model=model,
        inputs=inputs,
        backend=backend,
        out=out,
        rename=rename or (),
        merge=merge or (),
        stateless=stateless,
        blank=blank,
        keep_projections=keep_projections,
        quantized=quantized or (),
        description=description,
        author=author,
        license=license,
        template=template,
        dry_run=dry_run,
        trust_remote_code=trust_remote_code,
    )
    writing.show_written(written)
