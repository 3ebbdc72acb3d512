"""What every command shares: progress on stderr, exit codes, and choosing among projects."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperGroup

from ..errors import KernelgenError, SeveralProjects, one_line

T = TypeVar("T")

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
    typer.Argument(metavar="MODEL", help="A Hub id or URL, a local folder, or a model type."),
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
        _show_progress()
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


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        colour = "yellow" if record.levelno >= logging.WARNING else None
        typer.secho(record.getMessage(), err=True, fg=colour, dim=colour is None)


def _show_progress() -> None:
    logger = logging.getLogger("kernelgen")
    logger.handlers = [_Progress()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # The libraries' own bars and advice would be about twins that the user never sees.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
