"""The number of rows chooses the kernel: see mlp/tuning.py. Only Hopper gets the last three."""

from accuracy import DEVICE, HALF, assert_matches, random

from package._support.projection import Projection
from package.mlp import reference
from package.mlp.projection import Steps, fused_projection


def compare(rows):
    assert_matches(
        lambda x, weight: fused_projection(x, [Projection(weight)], Steps("silu", gated=True)),
        lambda x, weight: reference.project(x, weight, None, "silu", gated=True),
        random(rows, 128, dtype=HALF),
        random(2 * 256, 128, dtype=HALF) / 128**0.5,
        grad=False,
    )


def test_project_row():
    compare(1)


def test_project_few():
    compare(5)


def test_project_tiles():
    compare(70)


def test_project_many():
    compare(32_700 if DEVICE == "cuda" else 620)  # enough to fill the card twice
