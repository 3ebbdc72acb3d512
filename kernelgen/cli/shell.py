"""What every command shares: options, exit codes, and choosing among projects."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperGroup

from ..core.errors import KernelgenError, SeveralProjects, one_line
from .progress import show_log

T = TypeVar("T")


def _not_blank(text: str) -> str:
    """An unset shell variable would otherwise mean the default model."""
    if not text.strip():
        raise typer.BadParameter("It is empty. Name a model, such as Qwen/Qwen3-0.6B or llama.")
    return text


Folder = Annotated[
    Path | None,
    typer.Argument(
        metavar="[DIR]",
        help="The project. Default: the one that holds this folder, or the only one under it.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(metavar="M", help="A Hub id or URL, a local folder, or a model type."),
]
ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        callback=_not_blank,
        help="A Hub id or URL, a local folder, or a model type.",
    ),
]
Quantized = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FORMAT",
        help="Also read nf4, w4a16 or fp8 weights. A quantised checkpoint's own needs no flag.",
    ),
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Example inputs of the model, as safetensors."),
]
Uses = Annotated[
    list[str] | None,
    typer.Option("--use", metavar="KEY=Class", help="The mapping, where the card shows none."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run code that a model or a repo brings.")
]


class Commands(TyperGroup):
    """Turns errors into messages and exit codes, and takes `--debug` anywhere."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        others = [arg for arg in args if arg != "--debug"]
        return super().parse_args(ctx, ["--debug"] * (others != args) + others)

    def invoke(self, ctx: Any) -> Any:
        show_log()
        try:
            return super().invoke(ctx)
        except (KernelgenError, OSError) as error:
            if ctx.params["debug"]:
                raise
            ours = isinstance(error, KernelgenError)
            typer.echo(str(error) if ours else one_line(error), err=True)
            raise typer.Exit(getattr(error, "exit_code", 1)) from None


def on_project(action: Callable[[Any], T], folder: Any) -> T:
    """`action(folder)`. At a terminal, asks which project is meant when there are several."""
    try:
        return action(folder)
    except SeveralProjects as error:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise
        choices = {str(number): root for number, root in enumerate(error.folders, 1)}
    for number, root in choices.items():
        typer.echo(f"{number}. {root.name}", err=True)
    answer = ""
    while answer not in choices:
        answer = typer.prompt("Which project", err=True).strip()
    return action(choices[answer])
