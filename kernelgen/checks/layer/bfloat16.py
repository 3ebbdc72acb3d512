"""In bfloat16, results and gradients are no worse than twice the stock module's error."""

import torch

from ..harness.layer_trial import in_16_bits
from ..harness.subject import Subject
from ..harness.verdict import Skipped


def run(subject: Subject) -> str:
    if not subject.gpu and subject.has_triton:
        raise Skipped("It needs a GPU: Triton's interpreter is unreliable in bfloat16.")
    return in_16_bits(subject, torch.bfloat16)
