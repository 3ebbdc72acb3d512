"""The chart: for each case, how many times as fast as stock each entrant is."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas

from .results import Case, Results

COLUMNS = 3
_COLOURS = {"kernel": "#1f6feb", "stock": "#8c959f", "peer": "#c4ccd4", "limit": "white"}


def draw(results: Results, path: Path) -> None:
    cases = [case for case in results.cases if case.best(case.clock, "stock")]
    columns = max(min(COLUMNS, len(cases)), 1)
    rows = max(math.ceil(len(cases) / columns), 1)
    canvas = Canvas(figsize=(max(4.4 * columns, 7), 0.6 + 1.9 * rows), layout="constrained")
    title = f"Speed against stock eager: {results.model} on {results.hardware}, bfloat16"
    canvas.suptitle(title, fontsize=11, parse_math=False)
    for index, case in enumerate(cases, 1):
        _panel(canvas.add_subplot(rows, columns, index), case)
    canvas.savefig(path, dpi=120)


def _panel(axes: Any, case: Case) -> None:
    """Whiskers span the quartiles."""
    longest = 0.0
    for place, figure in enumerate(case.figures):
        time, speedup = figure.time(case.clock), case.speedup(figure, case.clock)
        if not (time and speedup):
            why = "  failed" if figure.failure else "  no time"
            axes.text(0, place, why, va="center", fontsize=8)
            continue
        slow, fast = (speedup * time.median / end for end in (time.high, time.low))
        edge = _COLOURS["stock"] if figure.role == "limit" else "none"
        axes.barh(place, speedup, 0.7, color=_COLOURS[figure.role], edgecolor=edge)
        axes.plot([slow, fast], [place, place], color="#24292f", linewidth=1)
        weight = "bold" if figure.role == "kernel" else "normal"
        axes.text(fast, place, f"  {speedup:.2f}x", va="center", fontsize=8, weight=weight)
        longest = max(longest, fast)
    subject = f"Whole model: {case.title}" if case.whole_model else case.title
    axes.set_title(f"{subject}\n{case.clock} time", fontsize=9, loc="left")
    axes.set_yticks(range(len(case.figures)), [figure.name for figure in case.figures], fontsize=8)
    axes.set(xlim=(0, 1.25 * longest), ylim=(len(case.figures) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
