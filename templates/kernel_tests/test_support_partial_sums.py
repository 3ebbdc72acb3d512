import torch
from accuracy import assert_matches, random

from package._support.partial_sums import totals


def test_sum_parts():
    assert_matches(
        lambda parts, weight: totals([parts], (weight,))[0],
        lambda parts, weight: torch.sum(parts, 0),
        random(700, 37),
        random(37),
        grad=False,
    )
