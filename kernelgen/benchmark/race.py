"""Timing one case. Each entrant (stock, kernel or peer) is verified, then all take turns."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ..core.errors import one_line
from .gpu import Call, Gpu, Graph
from .referee import Referee, WrongResult, floats_in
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
    scale: float = 1.0  # multiplies a roofline baseline's time, such as by 3 for backward
    held_bytes: int = 0  # added to the peak memory, such as a model's weights


@dataclass(frozen=True)
class Rules:
    """How a case is run. The stock entrant comes first."""

    digest: Callable[[Any], Sequence[Tensor]]  # from a result to the tensors to compare
    exact: Sequence[Tensor] | None = None  # the digest of stock's result in float32, if it is known
    graphs: bool = True
    grad: bool = False


def race(gpu: Gpu, entrants: Sequence[Entrant], rules: Rules) -> tuple[Figure, ...]:
    referee = Referee(rules.digest, rules.exact)
    lanes = [_Lane(entrant) for entrant in entrants]
    with gpu.timing(), torch.set_grad_enabled(rules.grad):
        for lane in lanes:
            lane.attempt(lane.warm_up, gpu, referee)
            if rules.graphs and not lane.failure:
                lane.attempt(lane.capture, gpu, referee)
            if lane.failure and lane.entrant.role == "stock":
                return (lane.figure(),)  # there is nothing to compare the others with
        running = [lane for lane in lanes if not lane.failure]
        seconds = sum(lane.seconds for lane in running)
        rounds = min(max(int(RACE_SECONDS / max(seconds, 1e-9)), FEWEST_ROUNDS), MOST_ROUNDS)
        for lane in (running[turn] for turn in turns(len(running), rounds)):
            if not lane.failure:
                lane.attempt(lane.sample, gpu)
    return _fastest_of_each_name([lane.figure() for lane in lanes])


def turns(entrants: int, rounds: int) -> Iterator[int]:
    """Each entrant once a round. The next is the one that has least often followed the last.

    A sample is affected by the GPU's temperature and clock speed after the one before it.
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


def describe(error: Exception) -> str:
    log.debug("A part of the benchmark failed", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError):
        return OUT_OF_MEMORY
    return str(error) if isinstance(error, WrongResult) else one_line(error)


@dataclass
class _Lane:
    """One entrant's calls, samples and failure during a race."""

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

    def attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            with self.entrant.context():
                action(*arguments)
        except Exception as error:  # one entrant's fault mustn't lose the others' figures
            self.failure = describe(error)
            self.calls, self.graph = (), None

    def warm_up(self, gpu: Gpu, referee: Referee) -> None:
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

    def capture(self, gpu: Gpu, referee: Referee) -> None:
        laps = min(MOST_GRAPH_CALLS, int(CAPTURE_SECONDS / self.seconds)) // len(self.calls)
        self.graph_calls = max(laps, 1) * len(self.calls)
        try:
            graph = gpu.capture(self.calls, self.graph_calls)
        except RuntimeError as error:
            self.note = f"no device time, as a CUDA graph can't hold it: {describe(error)}"
            return
        if self.entrant.role == "kernel":
            # A launch on the wrong stream is missing from the graph, and would seem to be free.
            for output in floats_in(graph.outputs[0])[:1]:
                output.detach().fill_(math.nan)
            graph.replay()
            try:
                referee.verify(graph.outputs[0])
            except WrongResult as wrong:
                raise WrongResult(f"in a CUDA graph, {wrong}") from None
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
    """A roofline can have several baselines, such as merged and split matmuls. Keep the best."""
    return tuple(
        min(
            (figure for figure in figures if figure.name == name),
            key=lambda figure: figure.device.median if figure.device else math.inf,
        )
        for name in dict.fromkeys(figure.name for figure in figures)
    )
