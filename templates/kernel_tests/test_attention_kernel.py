from accuracy import HALF, assert_matches, random

from package.attention import reference, split_heads

HEADS, SIZE = [6, 2, 2], 32


def test_heads_forward_and_backward():
    cos, sin = (random(1, 5, SIZE, dtype=HALF, seed=seed) for seed in range(2))

    def plain(qkv, *weights):
        parts = reference.split_heads(qkv, cos, sin, *weights, HEADS, 1e-6)
        return tuple(part.transpose(1, 2) for part in parts)

    assert_matches(
        lambda qkv, *weights: split_heads(qkv, cos, sin, HEADS, *weights, 1e-6),
        plain,
        random(2, 5, sum(HEADS) * SIZE, dtype=HALF),
        *(random(SIZE, dtype=HALF, seed=seed) for seed in range(2)),
    )
