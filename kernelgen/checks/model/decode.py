"""`generate` gives the stock model's logits from its cache, alone and in a padded batch."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from ..harness.subject import Subject
from ..harness.tensors import Tensors
from ..harness.verdict import Skipped, StockFailed, failing_as
from ..harness.whole import compare, summary

PROMPT, STEPS = 4, 3


def run(subject: Subject) -> str:
    models = subject.models
    kernel, alone, batch = models.kernel, models.inputs(1, PROMPT), models.inputs(2, PROMPT)
    if not models.stock.can_generate() or "input_ids" not in alone:
        raise Skipped("This model doesn't generate text.")
    mask = torch.ones_like(batch["input_ids"])
    mask[0, :2] = 0

    with failing_as("the path for one token, the cache, or the mask.", subject.package):
        subject.step(f"{STEPS} steps after {PROMPT} tokens, float32")
        shares = [compare(kernel, models.stock, alone, _generate)]
        subject.step(f"{STEPS} steps of a left-padded batch, float32")
        with suppress(StockFailed):
            shares += [compare(kernel, models.stock, batch | {"attention_mask": mask}, _generate)]
    what = "Cached steps match" + ", alone and in a padded batch" * (len(shares) > 1)
    return subject.proved(summary(what, *shares))


def _generate(model: Any, inputs: Tensors, precision: AbstractContextManager[None]) -> Tensors:
    forced = inputs["input_ids"][0].tolist()  # so that a near tie can't send the runs apart
    with precision:
        generated = model.generate(
            **inputs,
            max_new_tokens=STEPS,
            do_sample=False,
            num_beams=1,
            forced_eos_token_id=None,
            prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) % PROMPT]],
            output_logits=True,
            return_dict_in_generate=True,
            disable_compile=True,
        )
    return {f"output of step {i + 1}": logits for i, logits in enumerate(generated.logits)}
