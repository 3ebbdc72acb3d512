"""Whether each kernel pays: it is right, faster than stock somewhere, and slower nowhere."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .results import Case, Results, Spread, Verdict

MARGIN = 1.05  # a smaller difference counts as none


def with_cases(results: Results, cases: Iterable[Case]) -> Results:
    """`results` with these cases added, each in place of an earlier run of it, and judged anew."""
    merged = tuple({case.title: case for case in (*results.cases, *cases)}.values())
    failed = any(case.failure or case.failed("kernel", "stock") for case in merged)
    verdicts = tuple(judge(verdict.layer, merged) for verdict in results.verdicts)
    return replace(results, ok=not failed, cases=merged, verdicts=verdicts)


def judge(layer: str, cases: Sequence[Case]) -> Verdict:
    """Judge by wall time, which counts whether the host or the device is the bottleneck."""
    times: dict[str, tuple[Spread, Spread]] = {}
    for case in cases:
        stock = case.best("wall", "stock")
        if case.subject != layer or case.whole_model or not (stock and stock.wall):
            continue
        for figure in case.with_role("kernel"):
            if not figure.wall:
                return Verdict(layer, False, None, f"it failed at {case.shape}: {figure.failure}")
            times[case.shape] = figure.wall, stock.wall
    if not times:
        return Verdict(layer, None, None, "it wasn't timed alone")

    speedups = {shape: stock.median / ours.median for shape, (ours, stock) in times.items()}
    mean = round(statistics.geometric_mean(speedups.values()), 3)
    if slower := [shape for shape, (ours, stock) in times.items() if _beats(stock, ours)]:
        worst = min(slower, key=speedups.__getitem__)
        return Verdict(layer, False, mean, f"{speedups[worst]:.2f}x stock's speed at {worst}")
    if not any(_beats(ours, stock) for ours, stock in times.values()):
        return Verdict(layer, False, mean, "it is no faster than stock")
    span = dict.fromkeys(f"{pick(speedups.values()):.2f}x" for pick in (min, max))
    return Verdict(layer, True, mean, f"{' to '.join(span)} stock's speed in wall time")


def _beats(one: Spread, other: Spread) -> bool:
    return one.median * MARGIN < other.median and one.high < other.low
