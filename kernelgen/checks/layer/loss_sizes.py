"""A fused loss is right at the model's true vocabulary, in each dtype and under autocast."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ...compare.loss import IGNORED, adds_loss, loss_settings
from ...compare.tensors import Tensors, dtype_name, normal, poisoned_memory
from ...compare.tolerance import Reference, jittered, judge
from ...templates.package.loss import reference
from ..harness.subject import Subject
from ..harness.verdict import Skipped, failing_as, summary

_CAUSE = "a mask, an offset or a cast in the package's loss/ folder."


class Size(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int
    dtype: torch.dtype
    autocast: bool = False  # to `dtype`, over float32 tensors

    def __str__(self) -> str:
        how = "autocast to " * self.autocast + dtype_name(self.dtype)
        return f"{self.tokens} tokens x {self.hidden} x {self.vocabulary}, {how}"


def run(subject: Subject) -> str:
    if not any(map(adds_loss, subject.layers.values())):
        return "The package leaves the loss to the model."
    model = subject.models.load()
    if (settings := loss_settings(model, subject.models.inputs(1, 2))) is None:
        raise Skipped("The model never calls its fused loss: see `loss`.")

    shares = []
    for size in _sizes(subject):
        subject.step(str(size))
        with failing_as(_CAUSE, subject.package):
            shares.append(_try(subject, model.fused_loss, size, *settings))
    return subject.proved(
        summary(f"The loss and its gradients match at {len(shares)} sizes", *shares)
    )


def _sizes(subject: Subject) -> list[Size]:
    vocabulary, hidden = subject.skeleton.model.get_output_embeddings().weight.shape
    # Many tokens, for their vocabulary, take another route to the weight's gradient than a few do.
    if not subject.gpu:  # the interpreter is slow, and has no true bfloat16
        half = torch.float16
        true = Size(3, 4, vocabulary, torch.float32)
        return [true, Size(5, 32, 61, half), Size(5, 32, 301, half, autocast=True)]
    many = 2**24 // hidden + 1
    return [
        Size(67, 256, vocabulary, torch.float32),
        Size(67, 256, vocabulary, torch.bfloat16),
        Size(many, hidden, 1001, torch.bfloat16),
        Size(67, hidden, 1001, torch.float16),
        Size(11, hidden, 1001, torch.bfloat16, autocast=True),
    ]


def _try(
    subject: Subject, layer: Any, size: Size, bias: bool, scale: float, cap: float | None
) -> float:
    seed, device = subject.options.seed, subject.device
    dtype = torch.float32 if size.autocast else size.dtype
    tensors = {
        "hidden state": normal((size.tokens, size.hidden), seed, device),
        "weight": normal((size.vocabulary, size.hidden), seed + 1, device) * 3 / size.hidden**0.5,
        **({"bias": normal((size.vocabulary,), seed + 2, device)} if bias else {}),
    }
    # The first target is the last of the vocabulary, where a mask could go wrong.
    targets = (torch.arange(size.tokens, device=device) * 7919 - 1) % size.vocabulary
    targets[2::3] = IGNORED

    def results(loss: Callable[..., torch.Tensor], given: Tensors, exact: bool = False) -> Tensors:
        leaves = [(t.double() if exact else t).detach().requires_grad_() for t in given.values()]
        with torch.autocast(device, size.dtype) if size.autocast and not exact else nullcontext():
            total = loss(*[*leaves, None][:3], targets, IGNORED, scale, cap)
        found = torch.autograd.grad(0.375 * total, leaves)
        named = {f"gradient of the {name}": g for name, g in zip(given, found, strict=True)}
        return {"loss": total.detach(), **named}

    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    plain = partial(results, reference.linear_cross_entropy)

    def draw(number: int) -> Reference:
        moved = {n: jittered(t, number) if number else t for n, t in tensors.items()}
        return Reference(plain(moved), plain(moved, exact=True))

    with poisoned_memory():
        got = results(layer, tensors)
    return judge(got, draw)
