"""The causal convolution for one token."""

import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package.mixer import reference, window_kernel
from package.mixer.span import Parts, in_turns

PARTS = Parts(in_turns([300], 300), (), "silu")


def by_reference(x, weight, bias, window, count, parts):
    (y,) = reference.convolve(x, weight, bias, window, None, None, parts)
    reference.slide(x, window, count, parts)
    return y


def with_states(step):
    def run(x, weight, bias, window):
        window, count = window.clone(), torch.tensor(5, device=DEVICE)
        return step(x, weight, bias, window, count, PARTS), window, count

    return run


def test_convolve_one():
    assert_matches(
        with_states(window_kernel.forward),
        with_states(by_reference),
        random(2, 1, 300, dtype=HALF),
        random(300, 1, 3, dtype=HALF),
        random(300, dtype=HALF),
        random(2, 300, 3, dtype=HALF),
        grad=False,
    )
