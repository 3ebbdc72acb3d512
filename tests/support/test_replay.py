"""A replayed function gives what a call would, and is called whenever a tape might not."""

import threading
from collections import Counter

import pytest
import torch
from accuracy import DEVICE, random
from hypothesis import given
from hypothesis import strategies as st

from kernelgen.templates.package._support.replay import MOST_TAPES, replayed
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


def test_a_tape_of_aliased_inputs_gives_way_to_one_that_serves_both():
    x = random(4, 4)
    assert calls_to_compute(lambda _, a, b: a - 2 * b, (None, x, x), *pairs(), (None, x, x)) == 2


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
    calls = [(settings, OUTSIDE) for settings in range(MOST_TAPES + 1)]
    assert calls_to_compute(lambda _, x: -x, *calls, calls[-1], calls[0]) == len(calls) + 1
