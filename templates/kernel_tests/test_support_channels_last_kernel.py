import pytest
import torch
from accuracy import random

from package._support.channels_last_kernel import transpose


@pytest.mark.parametrize("shape", [(2, 3, 37, 41), (3, 70, 9, 11)])
def test_move_channels_last(shape):
    x = random(*shape)
    output = torch.empty_like(x, memory_format=torch.channels_last)
    transpose(x, output)
    assert torch.equal(output, x)
