"""Attention for one token."""

import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package.decoder import attention_kernel, reference


def compare(length):
    mask = (torch.arange(2 * length, device=DEVICE) % 5 != 3).view(2, 1, 1, length)
    assert_matches(
        lambda q, k, v: attention_kernel.forward(q, k, v, mask, 0.2),
        lambda q, k, v: reference.attend(q, k, v, mask, 0.2),
        random(2, 4, 1, 40, dtype=HALF),
        random(2, 2, length, 40, dtype=HALF, seed=1),
        random(2, 2, length, 40, dtype=HALF, seed=2),
        grad=False,
    )


def test_attend_span():
    compare(70)


def test_combine_spans():
    compare(700)
