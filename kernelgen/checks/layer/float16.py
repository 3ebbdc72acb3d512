"""In float16, results and gradients are no worse than twice the stock module's error."""

import torch

from ..harness.layer_trial import in_16_bits
from ..harness.subject import Subject


def run(subject: Subject) -> str:
    return in_16_bits(subject, torch.float16)
