"""In `train()`, loaded as the card says, the output and every gradient are the stock model's."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from kernels import Mode

from ...model import main_output
from ...model.quiet import own_randomness
from ...patching import isolated
from ..harness.models import gradients
from ..harness.pairs import without_cache
from ..harness.subject import Subject
from ..harness.tensors import Tensors, normal
from ..harness.verdict import failing_as
from ..harness.whole import OUTPUT, compare, summary

_GRADIENT = "gradient of "
_CAUSE = (
    "train() runs the Layout's own `forward`. It must compute the same, apply any dropout, and "
    "pass gradients on. `backward` checks the kernel's alone."
)


def run(subject: Subject) -> str:
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    # Fused attention draws its dropout differently in each dtype.
    stock = models.load_stock(attn_implementation="eager").train()
    kernel = models.load(attn_implementation="eager", mode=Mode.INFERENCE)

    def renamed(results: Tensors) -> Tensors:
        by_name = {n.removeprefix(_GRADIENT): t for n, t in results.items() if n != OUTPUT}
        converted = {_GRADIENT + n: t for n, t in models.translate(by_name).items()}
        return {OUTPUT: results[OUTPUT], **converted}

    subject.step("A training step of 2x5 tokens, float32")
    with failing_as(_CAUSE, subject.package):
        step = partial(_step, subject.options.seed)
        with isolated(subject.package.uses):  # the card's registrations still hold for a user
            kernel.train()
        share = compare(kernel, stock, models.inputs(2, 5), step, renamed)
    return subject.proved(
        summary(f"The output and {len(gradients(kernel))} gradients match", share)
    )


def _step(
    seed: int, model: Any, inputs: Tensors, precision: AbstractContextManager[None]
) -> Tensors:
    with own_randomness(seed), torch.enable_grad(), precision:
        torch.cuda.manual_seed(seed)
        output = main_output(model(**inputs, **without_cache(model)))
    output.backward(normal(output.shape, seed, output.device).to(output.dtype))
    return {OUTPUT: output.detach()} | {_GRADIENT + n: g for n, g in gradients(model).items()}
