"""With a fused loss, a training step with labels has the stock loss, gradients and logits."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from kernels import Mode

from ...compare.loss import IGNORED, adds_loss, loss_and_gradients, with_labels
from ...compare.outcomes import by_stock
from ...compare.tensors import Tensors
from ...compare.whole_model import (
    OUTPUT,
    Precision,
    compare,
    perform,
    translate_gradients,
    without_cache,
)
from ..harness.launched import launched_by
from ..harness.subject import Subject
from ..harness.verdict import Failed, StockFailed, failing_as, summary

_CAUSE = "the package's loss/ folder computes another loss than the model's own code does."


def run(subject: Subject) -> str:
    losses = [use for use, layer in subject.layers.items() if adds_loss(layer)]
    if not losses:
        return "The package leaves the loss to the model."
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    # Fused attention draws its dropout differently in each dtype.
    stock = models.load_stock(attn_implementation="eager").train()
    kernel = models.load(attn_implementation="eager", mode=Mode.INFERENCE).train()
    inputs = with_labels(models.inputs(2, 4))
    renamed = partial(translate_gradients, models.kernel, models.stock)

    # Each model runs once before the comparison: BigBird's first call draws random numbers.
    with by_stock():
        perform(_logits, stock, inputs)
    with failing_as(_CAUSE, subject.package):
        _require_fusing(subject, losses[0], kernel, inputs)
        subject.step("A training step of 2x4 tokens with labels, float32")
        shares = [compare(kernel, stock, inputs, loss_and_gradients, renamed)]
        subject.step("Reading the logits of that step")
        shares.append(compare(kernel, stock, inputs, _logits))

        for model in (stock, kernel):  # what follows runs no backward pass through the layers
            model.requires_grad_(False).get_output_embeddings().requires_grad_(True)
            _untie_head(model)
        for case, more in _cases(inputs["labels"]):
            subject.step(f"A training step {case}")
            with suppress(StockFailed):  # not every model takes these arguments
                shares.append(compare(kernel, stock, inputs | more, loss_and_gradients))
    what = f"The loss, its gradients and the logits match in {len(shares)} kinds of step"
    return subject.proved(summary(what, *shares))


def _untie_head(model: Any) -> None:
    head = model.get_output_embeddings()
    shared, head.weight = head.weight, torch.nn.Parameter(head.weight.detach().clone())
    shared.requires_grad_(False)


def _cases(labels: torch.Tensor) -> Iterator[tuple[str, Tensors]]:
    count = {"num_items_in_batch": labels.new_tensor(11)}
    yield "with num_items_in_batch and shift_labels", {**count, "shift_labels": labels.flip(0)}
    yield "with no label at all", {**count, "labels": torch.full_like(labels, IGNORED)}


def _logits(model: Any, inputs: Tensors, precision: Precision) -> Tensors:
    with torch.no_grad(), precision:
        return {OUTPUT: model(**inputs, **without_cache(model)).logits * 1}


def _require_fusing(subject: Subject, use: Any, model: Any, inputs: Tensors) -> None:
    """The stock loss is right too, so only this shows that the fused one has run."""
    outputs = []

    def step(model: Any, inputs: Tensors, _: Precision) -> Tensors:
        with torch.no_grad():
            outputs.append(model(**inputs, **without_cache(model)))
        return {}

    launched = launched_by(subject, partial(perform, step, model, inputs))
    if type(outputs[0].logits) is torch.Tensor:
        raise Failed(
            f"The model computes all of its logits, so {use.layer} saves nothing.",
            "this model does something with its logits that the fused loss doesn't. "
            "`kernelgen new fused-loss` says whether it fits.",
        )
    code = subject.device_code[use]
    if code and not subject.why_kernels_cant_run() and not code.is_among(launched):
        raise Failed(
            f"{use.layer} has device code, and launches none of it.",
            "a condition always takes the fall-back.",
        )
