"""A replayed function gives what a call would, and is called whenever a tape might not."""

import threading
from collections import Counter

import pytest
import torch
from accuracy import DEVICE, random
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import has_torch_function_unary
from transformers import DynamicCache

from kernelgen.templates.package._support import replay
from kernelgen.templates.package._support.replay import (
    Tapes,
    called_at_each_replay,
    called_in_training,
    replayed,
)
from kernelgen.templates.package._support.runtime import recording
from kernelgen.templates.package.rms_norm import kernel

OUTSIDE = random(4, 4, seed=7)
OPERATIONS = [
    lambda a, b: a + 2 * b,
    lambda a, b: a.T.mm(b),
    lambda a, b: torch.cat([a, b], 1).split(4, dim=1)[1],
    lambda a, b: torch.addmm(a, a, b, alpha=0.5, out=torch.empty_like(a)),
    lambda a, b: a.clone().add_(b[0]),
    lambda a, b: a.T.contiguous(),
    lambda a, b: torch.empty_like(a.T, dtype=torch.float64).copy_(b).float(),
    lambda a, b: a + b.new_empty(()).zero_(),
    lambda a, b: a * torch.ones(size=b.shape, device=b.device),
    lambda a, b: kernel.forward(a.contiguous(), None, 1e-6, 0.0, False, b.contiguous()),
]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def calls_to_compute(function, *calls):
    """How often `function` really ran for these calls, each of which gave its result."""
    count = Counter()
    taped = replayed(lambda *arguments: count.update("n") or function(*arguments))
    for arguments in calls:
        torch.testing.assert_close(taped(*arguments), function(*arguments), rtol=0, atol=0)
    return count["n"]


def pairs(count=3):
    return [(None, random(4, 4, seed=2 * n), random(4, 4, seed=2 * n + 1)) for n in range(count)]


@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(), st.integers()), max_size=5))
def test_any_program_runs_once_and_is_then_replayed(program):
    def function(_, *values):
        values = list(values)
        for operation, a, b in program:
            values.append(operation(values[a % len(values)], values[b % len(values)]))
        return values[-1], None, values

    assert calls_to_compute(function, *pairs()) == 1


def test_each_setting_shape_layout_dtype_and_alignment_has_its_own_tape():
    def function(gain, x, y):
        return x.contiguous().view(x.numel()) * gain + x.element_size() + (y is None)

    x = random(4, 4)
    others = x[:2], x.T, x.half(), random(17)[1:].view(4, 4)
    calls = [(2, x, None), (3, x, None), (2, x, -x), *((2, other, None) for other in others)]
    assert calls_to_compute(function, *calls, *calls) == len(calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, a, b: a * b.max().item(),
        lambda _, a, b: a if a[0, 0] > b[0, 0] else b,
        lambda _, a, b: a + b.data_ptr() % 1000,
        lambda _, a, b: a + b.is_leaf,
        lambda _, a, b: torch.no_grad()(torch.add)(a, b),
        lambda _, a, b: torch.autocast(DEVICE)(torch.mm)(a, b),
        lambda _, a, b: Reversed.apply(a),
        lambda _, a, b: a + OUTSIDE,
        lambda _, a, b: a + OUTSIDE.shape[0],
        lambda _, a, b: kernel.forward(a, None, 1e-6, 0.0, False, OUTSIDE),
        lambda _, a, b: a * a[b > 0].numel(),
        lambda _, a, b: a * b.round().unique().numel(),
    ],
)
def test_a_function_that_reads_more_than_the_key_is_always_called(function):
    assert calls_to_compute(function, *pairs()) == 3


@pytest.mark.parametrize(
    ("mark", "calls"), [(called_at_each_replay, 2), (called_in_training, 2), (lambda op: op, 3)]
)
def test_an_autograd_node_keeps_its_gradient(mark, calls):
    def function(_, x):
        count.update("n")
        return 2 * mark(Reversed.apply)(x) if x.requires_grad else x + 0

    taped, count = replayed(function), Counter()
    taped(None, random(4))
    for x in (random(4).requires_grad_() for _ in range(2)):
        taped(None, x).sum().backward()
        assert x.grad.tolist() == [-2] * 4
    assert count["n"] == calls


def test_a_call_that_each_replay_makes_sees_no_recorder():
    watched = []
    look = called_at_each_replay(lambda x: watched.append(has_torch_function_unary(x)) or x)
    assert calls_to_compute(lambda _, a, b: look(a) + b, *pairs()) == 1
    assert watched == [False] * 6


def test_inputs_that_were_one_tensor_may_later_be_two():
    (_, a, b), (_, c, _) = pairs(2)
    assert calls_to_compute(lambda _, x, y: x - 2 * y, (0, a, a), (0, c, c), (0, a, b)) == 2


def test_an_inner_tape_does_not_hide_its_launch_from_an_outer_one():
    inner = replayed(lambda _, a, b: OPERATIONS[-1](a, b))
    inner(*pairs(1)[0])
    assert calls_to_compute(lambda _, a, b: inner(None, a, b) + 1, *pairs()) == 1


def test_another_threads_launch_is_not_recorded():
    def function(_, a, b):
        thread = threading.Thread(target=OPERATIONS[-1], args=(OUTSIDE, OUTSIDE))
        thread.start()
        thread.join()
        return a + b

    assert calls_to_compute(function, *pairs()) == 1


def test_an_error_leaves_no_tape_and_no_recorder():
    taped = replayed(lambda _, x: x.view(5))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="invalid for input"):
            taped(None, OUTSIDE)
    assert recording.recorder is None


def test_the_tapes_are_bounded():
    tapes = Tapes()
    for settings in range(replay.MOST_TAPES + 5):
        tapes.run(OUTSIDE.neg, settings, [OUTSIDE])
    assert len(tapes) == 5


total = called_at_each_replay(lambda x, keys: x + keys.sum(2, keepdim=True))


@pytest.mark.parametrize(
    ("use", "calls"),
    [
        (lambda x, cache, keys: total(x, keys) * isinstance(cache, DynamicCache), 1),
        (lambda x, cache, keys: total(x, keys=keys), 1),
        (lambda x, cache, keys: x + keys.sum(2, keepdim=True), 3),
        (lambda x, cache, keys: x * keys.shape[2], 3),
        (lambda x, cache, keys: x * cache.get_seq_length(), 3),
        (lambda x, cache, keys: x * len(cache), 3),
        (lambda x, cache, keys: setattr(cache, "seen", True) or x * cache.seen, 3),
    ],
)
def test_a_cache_is_updated_at_each_replay_and_any_other_use_prevents_one(use, calls):
    def step(x, cache):
        return use(x, cache, cache.update(x, x, 0)[0])

    def call():
        count.update("n")
        return step(x, recording.recorder.stand_in(ours, "update") if recording.recorder else ours)

    tapes, count, ours, theirs = Tapes(), Counter(), DynamicCache(), DynamicCache()
    for x in torch.randn(3, 1, 2, 1, 4, device=DEVICE):
        torch.testing.assert_close(tapes.run(call, None, [x], [ours]), step(x, theirs))
    assert (count["n"], ours.get_seq_length(), vars(ours).keys()) == (calls, 3, vars(theirs).keys())
