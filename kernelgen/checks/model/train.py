"""In `train()`, loaded as the card says, the output and every gradient are the stock model's."""

from functools import partial
from typing import Any

import torch
from kernels import Mode

from ...compare.tensors import Tensors, gradients
from ...compare.whole_model import (
    Precision,
    compare,
    translate_gradients,
    with_gradients,
)
from ...loading.patching import isolated
from ...model.quiet import own_randomness
from ..harness.subject import Subject
from ..harness.verdict import failing_as, summary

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

    renamed = partial(translate_gradients, models.kernel, models.stock)

    subject.step("A training step of 2x5 tokens, float32")
    with failing_as(_CAUSE, subject.package):
        with isolated(subject.package.uses):  # the card's registrations still hold for a user
            kernel.train()
        step = partial(_step, subject.options.seed)
        inputs = models.inputs(2, 5)
        share = compare(kernel, stock, inputs, step, renamed)
    return subject.proved(
        summary(f"The output and {len(gradients(kernel))} gradients match", share)
    )


def _step(seed: int, model: Any, inputs: Tensors, precision: Precision) -> Tensors:
    """The seed picks the dropout and the incoming gradient too."""
    with own_randomness(seed):
        torch.cuda.manual_seed(seed)
        return with_gradients(model, inputs, precision, seed)
