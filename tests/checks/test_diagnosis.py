import pytest
import torch
from torch import nn

from kernelgen.checks.harness.diagnosis import diagnose
from kernelgen.compare.tolerance import Mismatch


@pytest.mark.parametrize(("error", "is_near"), [(1.01e-6, True), (1.8e-6, True), (2e-6, False)])
def test_only_a_narrow_miss_is_put_down_to_rounding(error, is_near):
    exact = torch.ones(4, 4, dtype=torch.float64)
    mismatch = Mismatch("gradient of weight", exact + error * torch.eye(4), exact, 1e-6)
    assert ("another --seed" in diagnose(mismatch, nn.Identity(), dict)) == is_near


RAMP = torch.linspace(1, 2, 16, dtype=torch.float64).view(4, 4)


@pytest.mark.parametrize(
    ("got", "exact", "cause"),
    [
        (RAMP * 1.5, RAMP, "1.5 times too large"),
        (RAMP * 1.007, RAMP, "1.007 times too large"),
        (RAMP + 0.015 * torch.eye(4), RAMP, "another --seed"),
        (RAMP.flip(0) * 0.007 + 0.001, RAMP * 1e-12, "another --seed"),
        (RAMP.T * 0.007, RAMP.T * 1e-12, "another --seed"),
    ],
    ids=["large factor", "small factor", "a few values", "noise on zeros", "noise like the zeros"],
)
def test_a_factor_is_blamed_only_if_it_explains_the_error(got, exact, cause):
    assert cause in diagnose(Mismatch("gradient of weight", got, exact, 0.01), nn.Identity(), dict)
