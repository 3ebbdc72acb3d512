"""Attention for many tokens, forward and backward."""

import torch
from accuracy import DEVICE, HALF, assert_matches, random

from package.decoder import reference
from package.decoder.attention import attend_many


def compare(mask):
    assert_matches(
        lambda q, k, v: attend_many(q, k, v, mask, 0.2, causal=mask is None),
        lambda q, k, v: reference.attend(q, k, v, mask, 0.2, causal=mask is None),
        random(2, 4, 70, 40, dtype=HALF),
        random(2, 2, 70, 40, dtype=HALF, seed=1),
        random(2, 2, 70, 40, dtype=HALF, seed=2),
    )


def test_causal_attention():
    compare(None)


def test_pack_mask():
    compare(torch.ones(1, 1, 70, 70, dtype=torch.bool, device=DEVICE).tril().triu(-20))
