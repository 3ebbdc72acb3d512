"""Finding the fastest right answer for each rule that a workload asks.

A candidate is timed inside the workload, where it meets the same caches and neighbours as in use.
"""

import json
import math
import statistics
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import Any

from ..benchmark.referee import Referee, WrongResult, floats_in
from ..compare.tensors import poisoned_memory
from ..compare.tolerance import BFLOAT16_MODEL_LIMIT, bound, rms_bound, rms_error
from ..core.processes import Send
from .compilers import Compilers
from .job import COMPILING_AHEAD, OutOfTime, Timed, Trial, Workload
from .steering import Answers, Site, Steering
from .stopwatch import Stopwatch

# The share of a workload's time that a candidate has to save. A graph's time varies less.
LEAST_GAIN, LEAST_GAIN_IN_A_GRAPH = 0.015, 0.005
FINALISTS, ROUNDS = 3, 3


class Search:
    def __init__(
        self,
        steering: Steering,
        compilers: Compilers,
        stopwatch: Stopwatch,
        crashed: Collection[Trial],
        send: Send,
        step: Callable[[str], None],
    ) -> None:
        self.steering, self.compilers, self.stopwatch = steering, compilers, stopwatch
        self.crashed, self.send, self.step = crashed, send, step

    def tune(self, workload: Workload) -> Timed:
        self.workload = workload
        self.referee: Any = None
        self.least_gain = LEAST_GAIN_IN_A_GRAPH if workload.in_a_graph else LEAST_GAIN
        self.stopwatch.release()
        self.step(workload.name)
        decided = self.steering.decided
        with self.compilers.awaited(lambda left: self.step(f"{workload.name}: compiling {left}")):
            for answers in ({}, decided):
                self._compile_ahead(answers, lambda: workload.start()())
            self.steering.give({})
            self.call = workload.start()
            self._settle({})
            return Timed(workload.name, self._time({}), self._time(decided))

    def _settle(self, held: Answers) -> None:
        """Decide each open site that is asked, while those in `held` have these answers."""
        steering = self.steering
        while sites := self._open_sites(held):
            # A switch may change what else is asked or compiled, so it goes first.
            if switches := [site for site in sites if len(steering.candidates[site]) == 1]:
                sites = switches[:1]
            for row in zip_longest(*map(self._candidates, sites)):
                self._compile_ahead(steering.decided | held | dict(zip(sites, row, strict=True)))
            for site in sites:
                if site in self._open_sites(held):
                    self._decide(site, held)

    def _open_sites(self, held: Answers) -> list[Site]:
        steering = self.steering
        steering.give(steering.decided | held)
        self.call()
        closed = steering.decided | held
        return [site for site in steering.asked if steering.candidates[site] and site not in closed]

    def _candidates(self, site: Site) -> list[str]:
        return [
            c for c in self.steering.candidates[site] if Trial(site.rule, c) not in self.crashed
        ]

    def _decide(self, site: Site, held: Answers) -> None:
        decided, candidates = self.steering.decided, self._candidates(site)
        others: Answers = {s: None for s in self.steering.asked if s not in decided}
        asked, times = set(self.steering.asked), {}
        by_rule = self._time(decided | held)
        for number, candidate in enumerate(candidates, 1):
            self.step(f"{self.workload.name}: {site.rule}, {number} of {len(candidates)}")
            trying = held | {site: candidate}
            with self._trial(site, candidate):
                time = self._time(decided | trying)
                if self.steering.asked.keys() - asked:  # it runs a kernel with rules of its own
                    self._settle(others | trying)
                    self.send(("trial", Trial(site.rule, candidate)))
                    time = self._time(decided | trying)
                times[candidate] = time

        entry: dict[str, Any] = {"for": json.loads(site.arguments)}
        faster = [c for c in times if times[c] < by_rule * (1 - self.least_gain)]
        winner, gain = self._final(site, held, sorted(faster, key=times.__getitem__))
        if winner is not None:
            entry |= {"use": json.loads(winner), "saves": f"{gain:.1%} of {self.workload.name}"}
        decided[site] = winner
        self.send(("entry", site.rule, entry))

    def _final(self, site: Site, held: Answers, fastest: list[str]) -> tuple[str | None, float]:
        """The best of the first few that are right, and the share of the time that it saves."""
        answers = self.steering.decided | held
        times: dict[str, list[float]] = {}
        if fastest and self.referee is None:
            self.referee = self._new_referee()
        for candidate in fastest:
            if len(times) < FINALISTS:
                with self._trial(site, candidate):
                    self.referee.verify(self._result(answers | {site: candidate}))
                    times[candidate] = []
        by_rule = []
        for _ in range(ROUNDS if times else 0):
            self.step(f"{self.workload.name}: {site.rule}, timing the best again")
            by_rule.append(self._time(answers))
            for candidate, rounds in times.items():
                rounds.append(math.inf)
                with self._trial(site, candidate):
                    rounds[-1] = self._time(answers | {site: candidate})
        gains = {candidate: self._gain(rounds, by_rule) for candidate, rounds in times.items()}
        best = max(gains, key=gains.__getitem__, default=None)
        return (best, gains[best]) if best and gains[best] > self.least_gain else (None, 0.0)

    def _gain(self, times: list[float], by_rule: list[float]) -> float:
        """Zero unless it wins every round. Out of a graph, its worst must beat the rule's best."""
        gains = [1 - time / other for time, other in zip(times, by_rule, strict=True)]
        is_clear = self.workload.in_a_graph or max(times) < min(by_rule)
        return statistics.median(gains) if is_clear and min(gains) > self.least_gain / 2 else 0.0

    def _new_referee(self) -> Any:
        """A candidate may be twice as far from the exact result as the rules' own is."""
        exact, by_rules = floats_in(self.workload.exact()), floats_in(self._result({}))
        if not rms_error(by_rules[0], exact[0]) <= BFLOAT16_MODEL_LIMIT:
            raise WrongResult("even with the rules, it isn't the original's: run `kernelgen check`")
        referee = Referee(floats_in, exact)
        dtype, pairs = by_rules[0].dtype, zip(by_rules, exact, strict=True)
        referee.bounds = [(rms_bound(*pair, dtype), bound(*pair, dtype)) for pair in pairs]
        return referee

    def _result(self, answers: Answers) -> Any:
        self.steering.give(answers)
        call = self.workload.start()
        with poisoned_memory():
            return call()

    def _time(self, answers: Answers) -> float:
        self.steering.give(answers)
        if self.workload.in_a_graph:
            return self.stopwatch.in_a_graph(self.call)
        return self.stopwatch.eagerly(self.call, self.workload.first)

    def _compile_ahead(self, answers: Answers, call: Callable[[], Any] | None = None) -> None:
        if COMPILING_AHEAD in self.crashed:
            return
        self.send(("trial", COMPILING_AHEAD))
        self.steering.give(answers)
        with self.compilers.ahead(), suppress(Exception):  # a true run meets the same error
            (call or self.call)()
        self.stopwatch.wait()
        self.send(("trial", None))

    @contextmanager
    def _trial(self, site: Site, candidate: str) -> Iterator[None]:
        """If the candidate doesn't compile, doesn't fit or is wrong, the block just ends."""
        self.send(("trial", Trial(site.rule, candidate)))
        try:
            yield
        except OutOfTime:
            raise
        except Exception:
            self.stopwatch.wait()
            self.steering.give({})
            self.call = self.workload.start()  # it may have stopped halfway through a step
        self.stopwatch.wait()
        self.send(("trial", None))
