"""In float16, results and gradients are no worse than twice the stock module's error."""

import torch

from ..harness.subject import Subject
from ..harness.trial import in_16_bits


def run(subject: Subject) -> str:
    return in_16_bits(subject, torch.float16)
