"""Tracing the same code again: with optional tensors left out, and at other ranks."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from ..plan.probing import NoMatch
from .program import Program
from .trace.recording import Recording
from .trace.values import AUTOCAST, Traced

MOST_OPTIONAL = 3  # each one doubles the number of traces


@dataclass(frozen=True)
class Trace:
    recording: Recording
    returned: Any

    @cached_property
    def results(self) -> list[Traced]:
        found = list(self.returned) if isinstance(self.returned, tuple) else [self.returned]
        if not found or not all(isinstance(result, Traced) for result in found):
            raise NoMatch("it returns something other than tensors")
        self.recording.require_intact(*found)
        codes, given = ({t.code for t in ts} for ts in (found, self.recording.tensors.values()))
        if len(codes) < len(found) or codes & given:
            raise NoMatch("it returns a tensor unchanged")
        return found

    @cached_property
    def program(self) -> Program:
        return Program(self.recording, self.results)


Run = Callable[[Recording], Any]  # traces the code into this recording, and gives its result


def trace(run: Run, absent: Collection[str] = (), shapes: Mapping[str, Any] | None = None) -> Trace:
    recording = Recording(absent, shapes or {})
    return Trace(recording, run(recording))


def with_optional_tensors(run: Run, full: Trace, names: list[str]) -> dict[frozenset[str], Trace]:
    """A trace for each way of leaving out those of `names` that one kernel can do without."""

    def all_ways(optional: list[str]) -> dict[frozenset[str], Trace]:
        traces = {frozenset[str](): full}
        for count in range(1, len(optional) + 1):
            for absent in map(frozenset, combinations(optional, count)):
                traces[absent] = trace(run, [full.recording.leaves[name].source for name in absent])
                _require_same_kernel(full, traces[absent], absent)
        return traces

    accepted: list[str] = []
    traces = all_ways(accepted)
    for name in names:
        with suppress(NoMatch):
            if len(accepted) < MOST_OPTIONAL:
                traces = all_ways([*accepted, name])
                accepted.append(name)
    return traces


def _require_same_kernel(full: Trace, variant: Trace, absent: frozenset[str]) -> None:
    ours, theirs = full.program, variant.program
    sources = {name: leaf.source for name, leaf in full.recording.leaves.items()}
    inputs = {port.name: port.dims for port in ours.inputs if port.dims is not None}
    fits = (
        all(sources.get(name) == leaf.source for name, leaf in variant.recording.leaves.items())
        and not absent & set(re.findall(r"\w+", " ".join(full.recording.conditions())))
        and ours.main.name == theirs.main.name
        and all(port.dims in (None, inputs.get(port.name)) for port in theirs.inputs)
        and set(theirs.conditions) <= set(ours.conditions)
        and (ours.reduces, ours.reduces and ours.col)
        == (theirs.reduces, theirs.reduces and theirs.col)
        and (ours.reduced, ours.window) == (theirs.reduced, theirs.window)
        and [(p.dims, p.dtype - absent - {AUTOCAST}) for p in ours.outputs]
        == [(p.dims, p.dtype - {AUTOCAST}) for p in theirs.outputs]
        and set(ours.widened_by_autocast()) - absent <= set(theirs.widened_by_autocast())
        and isinstance(full.returned, tuple) == isinstance(variant.returned, tuple)
    )
    if not fits:
        raise NoMatch("it needs another kernel without that tensor")


def widened_inputs(traces: Mapping[frozenset[str], Trace]) -> list[tuple[list[str], str]]:
    """Each input to cast under autocast, after the tensors whose absence leaves that to it."""
    found: list[tuple[list[str], str]] = []
    for absent in sorted(traces, key=len):
        for name in traces[absent].program.widened_by_autocast():
            if not any(name == other and absent >= set(without) for without, other in found):
                found.append((sorted(absent), name))
    return found


def holds_at_any_rank(
    run: Run, traces: Mapping[frozenset[str], Trace], outline: Callable[[Trace], object]
) -> bool:
    """Whether leading dimensions can come and go without changing what is generated."""
    full = traces[frozenset()]
    others = full.program.shapes_at_other_ranks()
    try:
        return bool(others) and all(
            outline(trace(run, traced.recording.absent, shapes)) == outline(traced)
            for traced in traces.values()
            for shapes in others
        )
    except NoMatch:
        return False
