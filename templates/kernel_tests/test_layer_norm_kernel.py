from accuracy import HALF, assert_matches, random

from package.layer_norm import layer_norm, reference


def test_layer_norm_forward_and_backward():
    assert_matches(
        lambda x, weight, bias: layer_norm(x, weight, bias, 1e-5),
        lambda x, weight, bias: reference.layer_norm(x, weight, bias, 1e-5),
        random(37, 200, dtype=HALF),
        random(200, dtype=HALF),
        random(200, dtype=HALF, seed=1),
    )
