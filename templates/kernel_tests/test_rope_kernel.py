from accuracy import HALF, assert_matches, random

from package.attention.reference import rotate
from package.rope import rope


def test_rotate_tokens():
    cos, sin = (random(1, 5, 32, dtype=HALF, seed=seed) for seed in range(2))
    assert_matches(
        lambda q, k: rope(q, k, cos, sin, 2),
        lambda q, k: (rotate(q, cos, sin), rotate(k, cos, sin)),
        random(2, 5, 6, 32, dtype=HALF),
        random(2, 5, 2, 32, dtype=HALF),
    )
