"""The gated delta rule: two key heads of 24, and four value heads of 40."""

from accuracy import HALF, assert_matches, random

from package.mixer import delta_kernel, reference
from package.mixer.gated_delta import gates
from package.mixer.span import Parts, in_turns

*CONVOLVED, GATE = in_turns((48, 48, 160, 160), 424, turns=2)
B, A = in_turns((4, 4), 424, start=416, turns=2)
PARTS = Parts(tuple(CONVOLVED), (GATE, B, A), "silu")


def with_state(step):
    def run(x, weight, window, state, a_log, dt_bias):
        state = state.clone()
        return step(x, weight, None, window, state, a_log, dt_bias, PARTS, 2.0), state

    return run


def test_delta_step():
    assert_matches(
        with_state(delta_kernel.step),
        with_state(reference.delta_step),
        random(2, 1, 424, dtype=HALF),
        random(256, 1, 4, dtype=HALF),
        random(2, 256, 4, dtype=HALF),
        random(2, 4, 24, 40),
        random(4, dtype=HALF),
        random(4, dtype=HALF, seed=1),
        grad=False,
    )


def test_gates():
    assert_matches(
        lambda x, *parameters: gates(B.of(x), A.of(x), *parameters, 2.0),
        lambda x, *parameters: reference.delta_gates(B.of(x), A.of(x), *parameters, 2.0),
        random(2, 150, 424, dtype=HALF),
        random(4, dtype=HALF),
        random(4, dtype=HALF, seed=1),
    )
