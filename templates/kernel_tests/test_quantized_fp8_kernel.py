import torch
from accuracy import HALF, assert_matches, random

from package._support.projection import Projection
from package.decoder import branch, reference
from package.quantized.format import on_a_grid
from package.quantized.fp8 import format_of

OUTER, INNER = 128, 192


def weight(n, k):
    values, scales = random(n, k).to(torch.float8_e4m3fn), random(n // 64, k // 64) / k**0.5
    return on_a_grid(format_of(64, 64), None, values, scales)


def compare(rows):
    first, down = weight(2 * INNER, OUTER), weight(OUTER, INNER)
    settings = reference.Settings(None, "silu", gated=True)

    def in_pytorch(x):
        dense = [Projection(p.packing.format.reference(p.packing).to(x)) for p in (first, down)]
        return reference.branch(settings, reference.Inputs(x, (dense[0],), dense[1], x))

    assert_matches(
        lambda x: branch.compute(settings, reference.Inputs(x, (first,), down, x)),
        in_pytorch,
        random(rows, OUTER, dtype=HALF),
        grad=rows > 100,
    )


def test_packed_row():
    compare(1)


def test_packed_rows():
    compare(21)


def test_unpack_weights():
    compare(300)  # the backward pass unpacks
