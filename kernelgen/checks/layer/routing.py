"""Experts are right however the tokens fall: all on one, none on some, or on another rank's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...compare.routing import experts_in
from ...compare.tensors import normal
from ...compat.transformers import as_expert_parallel
from ...templates.package.experts import weights_of
from ..harness.cases import MANY, ONE, SOME, LayerCase, one_for_each_layer
from ..harness.layer_trial import try_all
from ..harness.pairs import Arguments, Pair
from ..harness.subject import Subject

_CAUSE = (
    "a block of rows that spans two experts, a gradient that isn't cleared for an expert with no "
    "token, or an index past the last expert that isn't skipped."
)
_TOP_K = 3  # no power of two

# Each changes an even spread of choices over so many experts.
ROUTINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "experts with no token": lambda index, count: index - index % 2,
    "all tokens on one expert": lambda index, count: torch.full_like(index[:, :1], count - 1),
    "slots absent, as under expert parallelism": lambda index, count: index.masked_fill(
        index % 2 == 0, count
    ),
    "all slots absent": lambda index, count: torch.full_like(index, count),
}


def run(subject: Subject) -> str:
    half = subject.half
    kinds = [LayerCase(ONE), LayerCase(SOME, grad=True), LayerCase(SOME, half, grad=True)]
    kinds += [LayerCase(MANY, half, grad=True)] * (not subject.capped)
    cases = [
        (_routed(_on_a_rank(pair) if "absent" in note else pair, routing), replace(kind, note=note))
        for pair in _experts(one_for_each_layer(subject.pairs))
        for note, routing in ROUTINGS.items()
        for kind in kinds
    ]
    if not cases:
        return "No layer holds a mixture's experts."
    return try_all(subject, cases, _CAUSE)


def _experts(pairs: list[Pair]) -> Iterator[Pair]:
    """The experts alone, without the router that would choose for them."""
    for pair in pairs:
        ours = dict(pair.kernel.named_modules())
        for path, stock in experts_in(pair.stock).items():
            if path in ours:
                site = replace(pair.site, path=f"{pair.site.path}.{path}".rstrip("."))
                yield replace(pair, site=site, stock=stock, kernel=ours[path], by_row=False)


def _on_a_rank(pair: Pair) -> Pair:
    """As expert parallelism leaves them. Not every model's own loop takes an absent slot."""
    return replace(
        pair, stock=as_expert_parallel(pair.stock), kernel=as_expert_parallel(pair.kernel)
    )


def _routed(pair: Pair, routing: Callable[[Tensor, int], Tensor]) -> Pair:
    return replace(pair, recorded=partial(_arguments, pair, routing))


def _arguments(
    pair: Pair, routing: Callable[[Tensor, int], Tensor], batch: int, tokens: int
) -> Arguments:
    count, width, _ = weights_of(pair.stock)[1].weight.shape
    seed, device = pair.setup.options.seed + tokens, pair.setup.device
    x = normal((batch * tokens, width), seed, device)
    shares, index = normal((len(x), count), seed + 1, device).softmax(-1).topk(min(_TOP_K, count))
    index = routing(index, count)
    shares = shares[:, : index.shape[1]].masked_fill(index == count, 0.0)
    return (x.requires_grad_(), index, shares.requires_grad_()), {}
