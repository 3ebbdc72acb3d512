"""Showing the library's log on stderr: as lines, or at a terminal as a progress bar."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

_LOG = logging.getLogger("kernelgen")


def show_log() -> None:
    _LOG.handlers = [_Lines(logging.INFO)]
    _LOG.setLevel(logging.DEBUG)
    _LOG.propagate = False
    # The libraries' own bars and advice would be about twins that the user never sees.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@contextmanager
def progress_bar(*, keep_lines: bool = False) -> Iterator[None]:
    """At a terminal, one line shows what is being done, and goes when the block ends.

    `keep_lines` also leaves the log's lines above it, for a command whose steps change things.
    """
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield
        return
    activity = TextColumn(
        "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    columns = (BarColumn(20), TimeElapsedColumn(), activity)
    with Progress(
        *columns, console=console, transient=True, expand=True, redirect_stdout=False
    ) as bar:
        lines, _LOG.handlers = _LOG.handlers, [_Bar(bar, keep_lines)]
        try:
            yield
        finally:
            _LOG.handlers = lines


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        colour = "yellow" if record.levelno >= logging.WARNING else None
        typer.secho(record.getMessage(), err=True, fg=colour, dim=colour is None)


class _Bar(logging.Handler):
    """A record with `extra={"progress": (done, total)}` fills the bar. Others make it pulse."""

    def __init__(self, bar: Progress, keep_lines: bool) -> None:
        super().__init__()
        self.bar, self.keep_lines = bar, keep_lines
        self.task = bar.add_task("Starting", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            self.bar.console.out(text, style="yellow", highlight=False)
        elif record.levelno == logging.INFO or hasattr(record, "progress"):
            if self.keep_lines and record.levelno == logging.INFO:
                self.bar.console.out(text, style="dim", highlight=False)
            done, total = getattr(record, "progress", (0, None))
            self.bar.tasks[0].total = total  # `update` can't take a total away
            self.bar.update(self.task, description=text, completed=done)
