"""`save_pretrained` gives back the stock model's checkpoint, bit for bit."""

import torch

from ...compare.tensors import dtype_name
from ..harness.subject import Subject
from ..harness.training import require_stock_checkpoint
from ..harness.verdict import failing_as

_CAUSE = (
    "a rule can't be reversed. Write literal patterns, not regexes or prefixes; and parts of "
    "unequal size need a Concatenate subclass that splits them back."
)


def run(subject: Subject) -> str:
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    for dtype in (torch.float32, torch.bfloat16):
        subject.step(f"Loading in {dtype_name(dtype)} and saving")
        with failing_as(_CAUSE, subject.package):
            folder = models.save(models.load(dtype=dtype))
        count = require_stock_checkpoint(subject, folder, _CAUSE, dtype=dtype)
    return f"All {count} tensors come back bit for bit, in float32 and bfloat16."
