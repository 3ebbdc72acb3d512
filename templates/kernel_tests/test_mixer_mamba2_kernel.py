"""Mamba-2: four heads of 40, in two groups with a state size of 24."""

from accuracy import HALF, assert_matches, random

from package.mixer import mamba2_kernel, reference
from package.mixer.span import Parts, in_turns

*CONVOLVED, GATE, DT = in_turns((160, 48, 48, 160, 4), 420)
PARTS = Parts(tuple(CONVOLVED), (GATE, DT), "silu")


def with_state(step):
    def run(x, weight, bias, window, state, *parameters):
        state = state.clone()
        return step(x, weight, bias, window, state, *parameters, PARTS), state

    return run


def test_mamba2_step():
    assert_matches(
        with_state(mamba2_kernel.step),
        with_state(reference.mamba2_step),
        random(2, 1, 420, dtype=HALF),
        random(256, 1, 4, dtype=HALF),
        random(256, dtype=HALF),
        random(2, 256, 4, dtype=HALF),
        random(2, 4, 40, 24),
        *(random(4, dtype=HALF, seed=seed) for seed in range(3)),
        grad=False,
    )
