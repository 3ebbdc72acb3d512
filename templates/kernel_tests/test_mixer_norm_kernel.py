"""The gated RMSNorm, with a gate that lies in a wider projection."""

from accuracy import HALF, assert_matches, random

from package.mixer import reference
from package.mixer.gated_norm import gated_norm
from package.mixer.span import in_turns

_, GATE = in_turns((16, 96), 112, turns=2)


def compare(weights, norm):
    assert_matches(
        lambda y, projected, weight: gated_norm(y, GATE.of(projected), weight, norm),
        lambda y, projected, weight: reference.gated_norm(y, GATE.of(projected), weight, norm),
        random(2, 70, 96, dtype=HALF),
        random(2, 70, 112, dtype=HALF),
        random(weights, dtype=HALF),
    )


def test_heads_that_share_a_weight():
    compare(24, reference.Norm(24, 1e-6, "sigmoid"))


def test_groups_that_are_gated_first():
    compare(96, reference.Norm(48, 1e-6, "silu", gate_first=True))
