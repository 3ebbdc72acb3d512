import pytest
import torch
from torch import nn

from kernelgen.checks.harness.diagnosis import diagnose
from kernelgen.compare.tolerance import Mismatch


@pytest.mark.parametrize(("error", "is_near"), [(1.01e-6, True), (2e-6, False)])
def test_only_a_narrow_miss_is_put_down_to_rounding(error, is_near):
    exact = torch.ones(4, 4, dtype=torch.float64)
    mismatch = Mismatch("gradient of weight", exact + error * torch.eye(4), exact, 1e-6)
    assert ("another --seed" in diagnose(mismatch, nn.Identity(), dict)) == is_near
