import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package._support.projection import Projection
from package.decoder import branch, reference
from package.quantized.format import on_a_grid
from package.quantized.w4a16 import format_of

OUTER, INNER = 128, 192


def weight(n, k):
    nibbles = torch.randint(256, (n, k // 2), generator=torch.Generator().manual_seed(n))
    scales = random(n, k // 64, dtype=HALF) / (4 * k**0.5)
    return on_a_grid(format_of(1, 64), None, nibbles.to(DEVICE, torch.uint8), scales)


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
