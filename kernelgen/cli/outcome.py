"""The one screen that `optimize` ends with."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ..core.commands import command, short_path
from ..core.project import open_project
from .check import by_reason

if TYPE_CHECKING:
    from ..benchmark import Results
    from ..checks import CheckResult, Report
    from ..workflows.optimize import Optimized

MARGIN = 12
# The checks that a user would ask about, in the user's words.
HEADLINES = {
    "logits": "logits",
    "decode": "generation",
    "train": "training",
    "save": "saving",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "compile": "torch.compile",
    "cuda-graph": "CUDA graphs",
}


def show_outcome(result: "Optimized") -> None:
    report, folder = result.report, short_path(result.root)
    kernels = [f"{kernel.layer} ({kernel.recipe})" for kernel in open_project(result.root).kernels]
    card = f"{Path(folder, 'CARD.md')} has the snippet that loads it."
    _section("Wrote", [f"{folder}, for {report.model}", ", ".join(kernels), card])
    _section("Left out", [f"{layer}: {reason}" for layer, reason in result.dropped.items()])
    _section("Proved", _proved(report), "green")
    _section("Not proved", _reasons(report.with_status("skipped")), "yellow")
    _section("Failed", _reasons(report.with_status("failed")), "red")
    if result.speed:
        _section("Speed", _speed(result.speed), None if result.speed.ok else "red")
    else:
        _section("Speed", [f"Not timed: {'there is no GPU' if report.ok else 'a check failed'}."])

    check, bench, push = (
        command(*words, result.root, *result.model_options)
        for words in (["check"], ["bench"], ["push", "OWNER/REPO"])
    )
    if not report.ok:
        steps = ["The project is kept. When it is mended:", check]
    elif result.speed is None:
        steps = [f"{bench}  # on a GPU", push]
    else:
        steps = [push if result.ok else bench]
    _section("Next", steps)


def _section(title: str, paragraphs: Iterable[str], colour: str | None = None) -> None:
    width = max(min(shutil.get_terminal_size().columns, 100) - MARGIN, 40)
    for paragraph in "\n".join(paragraphs).splitlines():
        if paragraph.removeprefix("Replay: ").startswith("kernelgen "):  # whole, to be copied
            lines = [typer.style(paragraph, fg="cyan")]
        else:
            lines = textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
        for line in lines:
            typer.echo(typer.style(f"{title:{MARGIN}}", fg=colour, bold=True) + line)
            title = ""


def _proved(report: "Report") -> Iterator[str]:
    passed = [result.name for result in report.with_status("passed")]
    among = ", ".join(words for name, words in HEADLINES.items() if name in passed)
    yield f"{len(passed)} of {len(report.checks)} checks, on {report.hardware}."
    if among:
        yield f"With random weights, as stock: {among}."
    if "real-weights" in passed:
        yield "With the real weights, as stock: logits."


def _reasons(results: Iterable["CheckResult"]) -> list[str]:
    return [f"{', '.join(r.name for r in same)}: {same[0].detail}" for same in by_reason(results)]


def _speed(speed: "Results") -> Iterator[str]:
    """The whole model's figures, slow ones too, and whatever couldn't be timed."""
    figures = []
    for case in speed.cases:
        ratio = case.speedup(case.best(case.clock, "kernel"), case.clock)
        if case.whole_model and ratio:
            static = f"generate {case.shape}, against stock's compiled static cache"
            figures.append(f"{static if case.subject == 'static' else case.title}: {ratio:.2f}x")
    if not figures:
        figures = [f"{v.layer}: {v.speedup:.2f}x" for v in speed.verdicts if v.speedup]
    if figures:
        yield f"Against stock, in bfloat16 on {speed.hardware}:"
        yield from figures
    for case in speed.cases:
        failures = [case.failure, *(figure.failure for figure in case.with_role("kernel"))]
        if failure := next(filter(None, failures), ""):
            yield f"{case.title} failed: {failure}"
