"""Trying a fused loss alone, at sizes that the twin doesn't have."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ...compare.loss import IGNORED, LossSettings, adds_loss, loss_settings
from ...compare.tensors import Tensors, dtype_name, normal, poisoned_memory
from ...compare.tolerance import Reference, jittered, judge
from ...templates.package.loss import reference
from .subject import Subject


@dataclass(frozen=True)
class LossTrial:
    subject: Subject
    layer: Any
    settings: LossSettings
    tokens: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype
    autocast: bool = False  # to `dtype`, over float32 tensors

    def __str__(self) -> str:
        how = "autocast to " * self.autocast + dtype_name(self.dtype)
        return f"{self.tokens} tokens x {self.hidden} x {self.vocabulary}, {how}"

    def launch(self) -> Tensors:
        return self._results(self.layer, self._tensors)

    def verify(self) -> float:
        def draw(number: int) -> Reference:
            moved = {n: jittered(t, number) if number else t for n, t in self._tensors.items()}
            plain = reference.linear_cross_entropy
            return Reference(self._results(plain, moved), self._results(plain, moved, exact=True))

        with poisoned_memory():
            got = self.launch()
        return judge(got, draw)

    @cached_property
    def _tensors(self) -> Tensors:
        seed, device = self.subject.options.seed, self.subject.device
        weight = normal((self.vocabulary, self.hidden), seed + 1, device) * 3 / self.hidden**0.5
        tensors = {"hidden state": normal((self.tokens, self.hidden), seed, device)}
        tensors["weight"] = weight
        if self.settings.has_bias:
            tensors["bias"] = normal((self.vocabulary,), seed + 2, device)
        return {n: t.to(torch.float32 if self.autocast else self.dtype) for n, t in tensors.items()}

    def _results(
        self, loss: Callable[..., torch.Tensor], given: Tensors, exact: bool = False
    ) -> Tensors:
        device = self.subject.device
        # The first target is the last of the vocabulary, where a mask could go wrong.
        targets = (torch.arange(self.tokens, device=device) * 7919 - 1) % self.vocabulary
        targets[2::3] = IGNORED
        leaves = [(t.double() if exact else t).detach().requires_grad_() for t in given.values()]
        rest = targets, IGNORED, self.settings.scale, self.settings.cap
        with torch.autocast(device, self.dtype) if self.autocast and not exact else nullcontext():
            total = loss(*[*leaves, None][:3], *rest)
        found = torch.autograd.grad(0.375 * total, leaves)
        named = {f"gradient of the {name}": g for name, g in zip(given, found, strict=True)}
        return {"loss": total.detach(), **named}


def loss_trials(subject: Subject, half: torch.dtype) -> list[LossTrial]:
    """There are none if the package has no loss, or the model never calls it."""
    if not any(map(adds_loss, subject.layers.values())):
        return []
    model = subject.models.load()
    if (settings := loss_settings(model, subject.models.inputs(1, 2))) is None:
        return []
    vocabulary, hidden = subject.skeleton.model.get_output_embeddings().weight.shape
    # Many tokens, for their vocabulary, take another route to the weight's gradient than a few do.
    sizes: list[Any] = [
        (67, 256, vocabulary, torch.float32),
        (67, 256, vocabulary, half),
        (2**24 // hidden + 1, hidden, 1001, half),
        (67, hidden, 1001, torch.float16),
        (11, hidden, 1001, half, True),
    ]
    if not subject.gpu:  # the interpreter is slow
        sizes = [(5, 32, 61, half), (5, 32, 301, half, True), (3, 4, vocabulary, torch.float32)]
    return [LossTrial(subject, model.fused_loss, settings, *size) for size in sizes]
