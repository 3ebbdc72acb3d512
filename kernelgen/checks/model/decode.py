"""`generate` gives the stock model's logits from its cache, alone and in a padded batch."""

from contextlib import suppress

import torch

from ...compare.whole_model import DECODE_STEPS, compare, decode
from ...plan.graphing import generates
from ..harness.subject import Subject
from ..harness.verdict import Skipped, StockFailed, failing_as, summary

PROMPT = 4


def run(subject: Subject) -> str:
    models = subject.models
    kernel, alone, batch = models.kernel, models.inputs(1, PROMPT), models.inputs(2, PROMPT)
    if not generates(models.twin):
        raise Skipped("This model doesn't generate text.")

    with failing_as("the path for one token, the cache, or the mask.", subject.package):
        subject.step(f"{DECODE_STEPS} steps after {PROMPT} tokens, float32")
        shares = [compare(kernel, models.stock, alone, decode)]
        if "input_ids" in batch:
            subject.step(f"{DECODE_STEPS} steps of a left-padded batch, float32")
            mask = torch.ones_like(batch["input_ids"])
            mask[0, :2] = 0
            with suppress(StockFailed):
                shares += [compare(kernel, models.stock, batch | {"attention_mask": mask}, decode)]
    what = "Cached steps match" + ", alone and in a padded batch" * (len(shares) > 1)
    return subject.proved(summary(what, *shares))
