import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package._support.projection import Projection
from package.decoder import branch, reference
from package.quantized.format import packed
from package.quantized.nf4 import format_of

OUTER, INNER = 128, 192


def weight(n, k):
    """With nested scales."""
    table, groups = random(16), n * k // 64
    nibbles, scales = (
        torch.randint(256, shape, generator=torch.Generator().manual_seed(n)).to(
            DEVICE, torch.uint8
        )
        for shape in [(n, k // 2), (groups,)]
    )
    nested = random(groups // 256 + 1) / k**0.5, random(256), random(1) / k**0.5
    format = format_of(64, tuple(table.tolist()), True)
    return packed(format, None, nibbles, scales.view(torch.int32), table, *nested)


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
