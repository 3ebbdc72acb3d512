"""One case: every entrant is verified and warmed up, and then they are timed in turns."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..errors import one_line
from .gpu import Call, Gpu, Graph
from .results import Figure, Role, Spread

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 0.004
CAPTURE_SECONDS = 0.01
MOST_GRAPH_CALLS = 64
MOST_REPEATS = 500
RACE_SECONDS = 20.0  # slow cases get fewer rounds
FEWEST_ROUNDS, MOST_ROUNDS = 6, 21
OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Entrant:
    name: str
    role: Role
    make: Callable[[], Sequence[Call]]  # the same work, once for each set of buffers
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    probe: Call | None = None  # what to verify, when it isn't the timed call's own result
    scale: float = 1.0  # a limit may stand for so many times its work
    held_bytes: int = 0  # memory that counts, though no call allocates it


@dataclass(frozen=True)
class Rules:
    """How a case is run. The stock entrant comes first."""

    digest: Callable[[Any], Sequence[Tensor]]  # from a result to the tensors to compare
    allowed: Callable[[float], float]  # from stock's own error to the error that passes
    reference: Sequence[Tensor] | None = None  # default: stock's result
    graphs: bool = True
    grad: bool = False


def race(gpu: Gpu, entrants: Sequence[Entrant], rules: Rules) -> tuple[Figure, ...]:
    referee = _Referee(rules)
    lanes = [_Lane(entrant) for entrant in entrants]
    with gpu.timing(), torch.set_grad_enabled(rules.grad):
        for lane in lanes:
            with lane.attempt():
                lane.warm_up(gpu, referee)
            if rules.graphs and not lane.failure:
                with lane.attempt():
                    lane.capture(gpu, referee)
            if lane.failure and lane.entrant.role == "stock":
                return (lane.figure(),)  # there is nothing to compare the others with
        running = [lane for lane in lanes if not lane.failure]
        seconds = sum(lane.seconds for lane in running)
        rounds = min(max(int(RACE_SECONDS / max(seconds, 1e-9)), FEWEST_ROUNDS), MOST_ROUNDS)
        for lane in (running[turn] for turn in turns(len(running), rounds)):
            if not lane.failure:
                with lane.attempt():
                    lane.sample(gpu)
    return _fastest_of_each_name([lane.figure() for lane in lanes])


def turns(entrants: int, rounds: int) -> Iterator[int]:
    """Each entrant once a round. The next is the one that has least often followed the last.

    A sample inherits the heat and the clock that the one before it left.
    """
    followers = [Counter[int]() for _ in range(entrants)]
    last = entrants - 1
    for _ in range(rounds):
        waiting = list(range(entrants))
        while waiting:
            chosen = min(waiting, key=followers[last].__getitem__)
            followers[last][chosen] += 1
            waiting.remove(chosen)
            yield (last := chosen)


def tensors_in(value: Any) -> list[Tensor]:
    """The floating-point tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    items = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, dict | list | tuple)
    return [tensor for item in items for tensor in tensors_in(item)] if nested else []


def describe(error: Exception) -> str:
    log.debug("A part of the benchmark failed", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError):
        return OUT_OF_MEMORY
    return str(error) if isinstance(error, _Wrong) else one_line(error)


class _Wrong(Exception):
    """An entrant's result isn't the stock result."""


class _Referee:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.reference = rules.reference
        self.allowed: list[float] = []

    @torch.no_grad()
    def verify(self, result: Any) -> float:
        """The largest relative error in `result`. The first result, stock's, sets the bar."""
        tensors = self.rules.digest(result)
        if self.reference is None:
            self.reference = [tensor.clone() for tensor in tensors]
        if not tensors or [t.shape for t in tensors] != [t.shape for t in self.reference]:
            raise _Wrong("its result isn't of the stock result's shape")
        errors = [_error(*pair) for pair in zip(tensors, self.reference, strict=True)]
        self.allowed = self.allowed or [self.rules.allowed(error) for error in errors]
        for error, allowed in zip(errors, self.allowed, strict=True):
            if not math.isfinite(error):
                raise _Wrong("its result isn't finite")
            if error > allowed:
                raise _Wrong(f"its result is wrong: an error of {error:.2g}, over {allowed:.2g}")
        return max(errors)


def _error(tensor: Tensor, reference: Tensor) -> float:
    reference = reference.float()
    return float((tensor.float() - reference).norm() / reference.norm().clamp_min(1e-30))


@dataclass
class _Lane:
    """An entrant while it races."""

    entrant: Entrant
    calls: Sequence[Call] = ()
    seconds: float = 0.0  # of wall time a call, roughly
    graph: Graph | None = None
    graph_calls: int = 0
    replays: int = 0
    error: float | None = None
    peak_bytes: int | None = None
    failure: str = ""
    note: str = ""
    device: list[float] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            with self.entrant.context():
                yield
        except Exception as error:  # one entrant's fault mustn't lose the others' figures
            self.failure = describe(error)
            self.calls, self.graph = (), None

    def warm_up(self, gpu: Gpu, referee: _Referee) -> None:
        entrant = self.entrant
        self.calls = entrant.make()
        if entrant.role != "limit":
            self.error = referee.verify((entrant.probe or self.calls[0])())
        if entrant.probe or entrant.role == "limit":
            self.calls[0]()
        for call in self.calls[1:]:
            call()

        def lap() -> None:
            self.seconds = gpu.wall_time(self.calls) / len(self.calls)

        self.peak_bytes = gpu.peak_bytes(lap) + entrant.held_bytes

    def capture(self, gpu: Gpu, referee: _Referee) -> None:
        laps = min(MOST_GRAPH_CALLS, int(CAPTURE_SECONDS / self.seconds)) // len(self.calls)
        self.graph_calls = max(laps, 1) * len(self.calls)
        try:
            graph = gpu.capture(self.calls, self.graph_calls)
        except RuntimeError as error:
            self.note = f"no device time, as a CUDA graph can't hold it: {describe(error)}"
            return
        if self.entrant.role == "kernel":
            # A launch on the wrong stream is missing from the graph, and would seem to be free.
            tensors_in(graph.outputs[0])[0].detach().fill_(math.nan)
            graph.replay()
            try:
                referee.verify(graph.outputs[0])
            except _Wrong as wrong:
                raise _Wrong(f"in a CUDA graph, {wrong}") from None
        self.graph = graph
        self.replays = _repeats(gpu.device_time(graph, 1))

    def sample(self, gpu: Gpu) -> None:
        if self.graph:
            seconds = gpu.device_time(self.graph, self.replays)
            self.device.append(seconds / (self.replays * self.graph_calls))
        if self.entrant.role != "limit":
            calls = list(islice(cycle(self.calls), _repeats(self.seconds)))
            self.wall.append(gpu.wall_time(calls) / len(calls))

    def figure(self) -> Figure:
        entrant = self.entrant
        if self.failure:
            return Figure(entrant.name, entrant.role, failure=self.failure)
        device, wall = (
            Spread.of([1e6 * entrant.scale * seconds for seconds in samples]) if samples else None
            for samples in (self.device, self.wall)
        )
        peak = None if entrant.role == "limit" else self.peak_bytes
        return Figure(entrant.name, entrant.role, device, wall, peak, self.error, note=self.note)


def _repeats(seconds: float) -> int:
    return min(math.ceil(SAMPLE_SECONDS / max(seconds, 1e-9)), MOST_REPEATS)


def _fastest_of_each_name(figures: Sequence[Figure]) -> tuple[Figure, ...]:
    """A limit may be entered in several ways. The fastest is the limit."""
    return tuple(
        min(
            (figure for figure in figures if figure.name == name),
            key=lambda figure: figure.device.median if figure.device else math.inf,
        )
        for name in dict.fromkeys(figure.name for figure in figures)
    )
