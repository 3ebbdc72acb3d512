"""A training step with labels, which is the only time that a fused loss runs."""

from typing import Any, NamedTuple

import torch

from .sites import layout_of
from .tensors import Tensors, gradients
from .whole_model import Precision, named, without_cache

IGNORED = -100


class LossSettings(NamedTuple):
    has_bias: bool
    scale: float
    cap: float | None


def adds_loss(layer: type) -> bool:
    """Whether this kernel class is a fused loss. It replaces no module, so it has no stock pair."""
    return getattr(layout_of(layer), "adds_loss", False)


def with_labels(inputs: Tensors) -> Tensors:
    """`inputs`, with their last token ids as labels. Every third label is ignored."""
    labels = [*inputs.values()][-1].clone()
    labels.view(-1)[2::3] = IGNORED
    return {**inputs, "labels": labels}


def loss_settings(model: Any, inputs: Tensors) -> LossSettings | None:
    """What `model` asks of its fused loss, or None if it never calls that."""
    calls: list[tuple[Any, ...]] = []
    with model.fused_loss.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model.train()(**with_labels(inputs), **without_cache(model))
    return next((LossSettings(call[2] is not None, *call[-2:]) for call in calls), None)


def loss_and_gradients(
    model: Any, inputs: Tensors, precision: Precision, **options: Any
) -> Tensors:
    """An action. The loss is scaled before the backward pass, as in gradient accumulation."""
    model.zero_grad()
    with torch.enable_grad(), precision:
        loss = model(**inputs, **without_cache(model), **options).loss
        (0.375 * loss).backward()
    return named(loss.detach(), gradients(model))
