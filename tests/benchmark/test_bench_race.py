"""The race and its verdict, with made-up entrants and times."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from bench_support import Cpu

from kernelgen.benchmark import Case, Figure, Spread
from kernelgen.benchmark.gpu import Graph, find_gpu
from kernelgen.benchmark.payoff import judge
from kernelgen.benchmark.race import (
    FEWEST_ROUNDS,
    MOST_ROUNDS,
    Entrant,
    Rules,
    race,
    turns,
)
from kernelgen.benchmark.referee import floats_in

RULES = Rules(floats_in, [torch.ones(3)])


def ones():
    return torch.ones(3)


def entrant(name, role, call=ones, **options):
    return Entrant(name, role, lambda: [call], **options)


class Scripted(Cpu):
    """A call takes as many microseconds as its `cost` says."""

    def __init__(self):
        self.turns = []

    def capture(self, calls, count):
        graph = super().capture(calls, 1)
        graph.replay.cost = count * calls[0].cost
        return graph

    def wall_time(self, calls):
        self.turns.append(calls[0].cost)
        return sum(call.cost for call in calls) / 1e6


def costing(cost):
    def call():
        return ones()

    call.cost = cost
    return call


def test_times_are_per_call_and_the_fastest_way_is_the_limit():
    limits = [entrant("copy", "limit", costing(cost), scale=2.5) for cost in (4, 2)]
    stock, limit = race(Scripted(), [entrant("stock", "stock", costing(30)), *limits], RULES)
    assert stock.device == stock.wall == Spread(30, 30, 30)
    assert (limit.device.median, limit.wall) == (5, None)


def test_entrants_take_turns_in_a_changing_order():
    gpu = Scripted()
    entrants = [entrant("stock", "stock", costing(1)), entrant("kernel", "kernel", costing(2))]
    race(gpu, entrants, Rules(floats_in, [torch.ones(3)], graphs=False))
    assert gpu.turns[2:8] == [1, 2, 2, 1, 1, 2]


@pytest.mark.parametrize("entrants", range(3, 9))
@pytest.mark.parametrize("rounds", range(FEWEST_ROUNDS, MOST_ROUNDS + 1))
def test_no_entrant_follows_one_other_in_most_of_its_samples(entrants, rounds):
    order = list(turns(entrants, rounds))
    for start in range(0, entrants * rounds, entrants):
        assert sorted(order[start : start + entrants]) == list(range(entrants))
    assert max(Counter(pairwise(order)).values()) <= rounds / 2


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: ones() * 1.02, "is wrong"),
        (lambda: ones() * torch.nan, "isn't finite"),
        (lambda: ones()[:1], "shape"),
        (lambda: None, "shape"),
    ],
)
def test_a_peer_that_fails_loses_only_its_own_figures(quick, call, why):
    entrants = [entrant("stock", "stock"), entrant("bad", "peer", call), entrant("ours", "kernel")]
    stock, bad, ours = race(Cpu(), entrants, RULES)
    assert why in bad.failure
    assert bad.wall is None
    assert stock.wall and ours.wall


def test_one_wrong_value_among_many_is_found(quick):
    right = torch.ones(1 << 20)
    wrong = right.index_fill(0, torch.tensor(5), 1.5)
    entrants = [entrant("stock", "stock", right.clone), entrant("ours", "kernel", wrong.clone)]
    _, ours = race(Cpu(), entrants, Rules(floats_in, [right]))
    assert "a value off by 0.5" in ours.failure


def test_work_that_a_graph_leaves_out_is_not_timed_as_free(quick):
    class Leaky(Cpu):
        def capture(self, calls, count):
            return Graph(lambda: None, [call() for call in calls])

    _, kernel = race(Leaky(), [entrant("stock", "stock"), entrant("kernel", "kernel")], RULES)
    assert kernel.failure == "in a CUDA graph, its result isn't finite"


@pytest.mark.gpu
def test_on_a_gpu_a_call_that_waits_keeps_its_wall_time_and_spoils_no_other():
    x = torch.randn(1 << 20, device="cuda")
    waiting = entrant("waits", "peer", lambda: x * x.new_ones(()).item())
    entrants = [entrant("stock", "stock", x.clone), waiting, entrant("ours", "kernel", x.clone)]
    _, waits, ours = race(find_gpu(), entrants, RULES)
    assert waits.wall and waits.note and not waits.device
    assert ours.device and ours.peak_bytes == x.nbytes


@pytest.mark.parametrize(
    ("speedups", "spread", "pays"),
    [
        ([2, 0.98], 0, True),
        ([2, 0.8], 0, False),
        ([2, 0.8], 0.2, True),
        ([1.02, 1.0], 0, False),
        ([], 0, None),
    ],
)
def test_a_kernel_pays_if_it_is_faster_somewhere_and_slower_nowhere(speedups, spread, pays):
    def figure(role, time):
        return Figure(role, role, wall=Spread(time, time * (1 - spread), time * (1 + spread)))

    cases = [
        Case("Norm", str(rows), figures=(figure("stock", speedup), figure("kernel", 1)))
        for rows, speedup in enumerate(speedups)
    ]
    assert judge("Norm", cases).pays is pays
