"""Transformers' temperature, top-k and top-p, and its draw, in one processor.

The draw uses the random numbers that `torch.multinomial` would, in the same way. So a seed gives
stock's token, unless rounding decides between two.
"""

from typing import Any, Optional

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from .._support import backend
from .._support.runtime import use_kernel
from .graph import CAPTURING

if backend.AVAILABLE:
    from . import sampling_kernel as kernel

_WARPERS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")  # in stock's order


class Drawn:
    """Stands for scores whose tokens, (batch, 1), are drawn. The loop's own draw just gets them."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple, kwargs: Any = None) -> Any:
        return {F.softmax: args[0], torch.multinomial: args[0].tokens}[func]


def with_fused_sampling(processors: list[Any], returns_scores: bool) -> list[Any]:
    """A `Sampler` goes in place of the last warpers in a row. If they end the list, it draws."""
    end = max(
        (i + 1 for i, p in enumerate(processors) if _is(p, _WARPERS)), default=len(processors)
    )
    start = end
    found: list[Any] = []
    for name in reversed(_WARPERS):
        is_there = start > 0 and _is(processors[start - 1], (name,))
        start -= is_there
        found.insert(0, processors[start] if is_there else None)
    draws = end == len(processors) and not returns_scores
    if not (draws or found[1]):
        return processors
    return [*processors[:start], Sampler(*found, draws=draws), *processors[end:]]


def _is(processor: Any, names: tuple[str, ...]) -> bool:
    kind = type(processor)
    return (
        any(kind is getattr(transformers, name) for name in names)
        and kind.__call__.__module__ == kind.__module__
        and getattr(processor, "filter_value", -torch.inf) == -torch.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
    )


class Sampler:
    """Takes the stock warpers, or None for each. Their settings are read at every step."""

    def __init__(self, *warpers: Optional[Any], draws: bool) -> None:
        self.warpers, self.draws = warpers, draws

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        """From scores, (batch, vocabulary), to those that the warpers give, or to a `Drawn`."""
        temperature, top_k, top_p = self.warpers
        settings = (
            temperature.temperature if temperature else 1.0,
            top_k.top_k if top_k else scores.shape[-1],
            top_p.top_p if top_p else 1.0,
        )
        if not (use_kernel(scores) and kernel.takes(scores, settings[1], draws=self.draws)):
            for warper in filter(None, self.warpers):
                scores = warper(input_ids, scores)
            return scores
        scores = scores.contiguous()
        if not self.draws:
            return kernel.warp(scores, *settings)
        with CAPTURING:
            noise = torch.empty_like(scores).exponential_()
        return Drawn(kernel.draw(scores, noise, *settings))
