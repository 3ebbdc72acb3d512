import pytest
from accuracy import DTYPES, assert_matches, random

from rmsnorm.rms_norm import reference, rms_norm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [7, 128, 1024])
@pytest.mark.parametrize("rows", [1, 37])
def test_values_and_gradients_match_the_reference(rows, width, dtype):
    assert_matches(
        lambda x, weight: rms_norm(x, weight, 1e-06, cast_first=True),
        lambda x, weight: reference.rms_norm(x, weight, 1e-06, cast_first=True),
        random(rows, width, dtype=dtype),
        random(width, dtype=dtype, seed=1),
    )
