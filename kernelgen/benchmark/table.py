"""Results as text: a line for progress, a table for the terminal, and Markdown for the card."""

import re
from collections.abc import Sequence

from .results import Case, Clock, Figure, Results, Spread

_HEADINGS = ("", "device", "wall", "vs stock", "(wall)", "peak memory", "rate", "of limit")


def one_line_summary(case: Case) -> str:
    """Each entrant's device time, with its wall time in brackets."""

    def entry(figure: Figure) -> str:
        times = [_time(figure.device)] * bool(figure.device)
        times += [f"({_time(figure.wall)})"] * bool(figure.wall)
        return " ".join([figure.name, *times, figure.failure or figure.note]).strip()

    return f"{case.title}: {case.failure or ', '.join(map(entry, case.figures))}"


def table(results: Results) -> str:
    rows = {case: [_row(case, figure) for figure in case.figures] for case in results.cases}
    cells = [_HEADINGS, *(row for own in rows.values() for row in own)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: Sequence[str]) -> str:
        padded = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        return "  ".join(["", row[0].ljust(widths[0]), *padded[1:]]).rstrip()

    lines = [heading(results), "", line(_HEADINGS)]
    for case, own in rows.items():
        lines.append(f"{case.title}: {case.failure or _against_peers(case)}".rstrip(": "))
        for figure, row in zip(case.figures, own, strict=True):
            lines.append(f"{line(row)}  {figure.failure or figure.note}".rstrip())
    lines.append("")
    for verdict in results.verdicts:
        if verdict.pays is not None:
            pays = "pays" if verdict.pays else "doesn't pay"
            lines.append(f"{verdict.layer} {pays}: {verdict.reason}.")
    return "\n".join(lines).rstrip()


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return f"{results.model} on {results.hardware}, in bfloat16, with {versions}"


def markdown(results: Results) -> str:
    rows = [["Work", "Time", "Stock", "Kernel", "Speed-up", "Best other"], ["---"] * 6]
    for case in results.cases:
        clock = case.clock
        stock, kernel = case.best(clock, "stock"), case.best(clock, "kernel")
        if not (stock and kernel):
            continue
        other = case.best(clock, "peer")
        rows.append(
            [
                _plain(f"Whole model: {case.title}" if case.whole_model else case.title),
                clock,
                _time(stock.time(clock)),
                _time(kernel.time(clock)) + " (compiled)" * (kernel.name != "kernel"),
                _times(case.speedup(kernel, clock)),
                f"{_time(other.time(clock))} (`{other.name}`)" if other else "",
            ]
        )
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"{_plain(heading(results))}:", "", *lines]) if rows[2:] else ""


def _against_peers(case: Case) -> str:
    def against(clock: Clock) -> str:
        peer = case.best(clock, "stock", "peer")
        ratio = case.ratio(case.best(clock, "kernel"), peer, clock)
        return f"{_times(ratio)} {peer.name} in {clock} time" if peer and ratio else ""

    return ", ".join(filter(None, [against("device"), against("wall")]))


def _row(case: Case, figure: Figure) -> tuple[str, ...]:
    rate = case.rate(figure)
    of_limit = case.ratio(figure, case.best(case.clock, "limit"), case.clock)
    return (
        figure.name,
        _with_spread(figure.device),
        _with_spread(figure.wall),
        _times(case.speedup(figure, "device")),
        _times(case.speedup(figure, "wall")),
        _memory(figure.peak_bytes),
        f"{_number(rate)} {case.unit}" if rate else "",
        f"{of_limit:.0%}" if of_limit else "",
    )


def _number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _time(time: Spread | None) -> str:
    if time is None:
        return ""
    return f"{_number(time.median)} µs" if time.median < 1e4 else f"{_number(time.median / 1e3)} ms"


def _with_spread(time: Spread | None) -> str:
    return f"{_time(time)} ±{(time.high - time.low) / (2 * time.median):.1%}" if time else ""


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def _memory(size: int | None) -> str:
    if size is None:
        return ""
    power = min(max(size.bit_length() - 1, 10) // 10, 3)
    return f"{_number(size / 1024**power)} {' KMG'[power]}iB"


def _plain(text: str) -> str:
    return re.sub(r"[^\w ,.:/+()-]|\b_|_\b", lambda m: f"&#{ord(m[0])};", " ".join(text.split()))
