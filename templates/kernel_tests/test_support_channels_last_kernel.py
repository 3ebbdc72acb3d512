import torch
from accuracy import random

from package._support.channels_last_kernel import transpose


def test_move_channels_last():
    for x in (random(2, 3, 37, 41), random(3, 70, 9, 11)):
        output = torch.empty_like(x, memory_format=torch.channels_last)
        transpose(x, output)
        assert torch.equal(output, x)
