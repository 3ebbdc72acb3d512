"""The causal convolution for many tokens."""

import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package.mixer import reference
from package.mixer.convolution import convolve_parts
from package.mixer.span import Parts, in_turns

*CONVOLVED, OTHER = in_turns((12, 20, 8), 40, turns=2)
PARTS = Parts(tuple(CONVOLVED), (OTHER,), "silu")


def compare(window=None, sequences=None, mask=None):
    assert_matches(
        lambda *tensors: convolve_parts(*tensors, sequences, mask, PARTS),
        lambda *tensors: reference.convolve(*tensors, sequences, mask, PARTS),
        random(2, 150, 40, dtype=HALF),
        random(32, 1, 4, dtype=HALF),
        random(32, dtype=HALF),
        window,
        grad=window is None,
    )


def test_packed_and_padded_sequences():
    places = torch.arange(300, device=DEVICE).view(2, 150)
    compare(sequences=(places**0.6).int(), mask=places % 7 > 0)


def test_after_cached_tokens():
    compare(window=random(2, 32, 4, dtype=HALF))
