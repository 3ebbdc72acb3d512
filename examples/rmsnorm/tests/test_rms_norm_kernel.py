from accuracy import HALF, assert_matches, random

from rmsnorm.rms_norm import reference, rms_norm


def test_rms_norm_forward_and_backward():
    assert_matches(
        lambda x, weight: rms_norm(x, weight, 1e-6),
        lambda x, weight: reference.rms_norm(x, weight, 1e-6),
        random(37, 200, dtype=HALF),
        random(200, dtype=HALF),
    )
