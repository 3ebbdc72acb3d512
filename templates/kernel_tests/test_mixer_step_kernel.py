"""The end of a mixer's step."""

import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package.mixer import reference, step_kernel
from package.mixer.span import Parts, in_turns

*CONVOLVED, GATE = in_turns((24, 24, 300, 96), 444, turns=2)
PARTS, NORM = Parts(tuple(CONVOLVED), (GATE,)), reference.Norm(24, 1e-6)


def by_reference(x, window, count, parts, y, weight, norm):
    reference.slide(x, window, count, parts)
    return reference.gated_norm(y, GATE.of(x), weight, norm)


def with_states(step):
    def run(x, window, y, weight):
        window, count = window.clone(), torch.tensor(5, device=DEVICE)
        return step(x, window, count, PARTS, y, weight, NORM), window, count

    return run


def test_end_step():
    assert_matches(
        with_states(step_kernel.forward),
        with_states(by_reference),
        random(2, 1, 444, dtype=HALF),
        random(2, 348, 4, dtype=HALF),
        random(2, 1, 96, dtype=HALF),
        random(48, dtype=HALF),
        grad=False,
    )
