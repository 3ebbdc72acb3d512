"""Trying a package's fused sampling beside Transformers' warpers and its draw."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ...compare.tensors import normal
from ...compare.tolerance import Reference, judge
from ...model.quiet import own_randomness
from .subject import Subject
from .verdict import Failed

ROWS = 6


@dataclass(frozen=True)
class SamplingTrial:
    subject: Subject
    fused: Any  # the package's function from stock's processors to its own
    top_k: int | None
    draws: bool

    def __str__(self) -> str:
        what = "a draw" if self.draws else "the scores"
        return f"Sampling {what} at temperature 0.7, top-k {self.top_k} and top-p 0.9"

    def launch(self) -> torch.Tensor:
        return self._sampled(self.fused(self._warpers(), returns_scores=not self.draws))

    def verify(self) -> float:
        got, wanted = self.launch(), self._sampled(self._warpers())
        if self.draws:
            if not torch.equal(got, wanted):
                raise Failed("A seed draws other tokens than it does in stock.")
            return 0.0
        if not torch.equal(kept := got != -torch.inf, wanted.isfinite()):
            raise Failed("It keeps other tokens than the stock warpers do.")
        exact = self._scores()[kept].double() / 0.7
        reference = Reference({"score": wanted[kept]}, {"score": exact})
        return judge({"score": got[kept]}, lambda _: reference)

    def _warpers(self) -> list[Any]:
        top_k = [TopKLogitsWarper(self.top_k)] if self.top_k else []
        return [TemperatureLogitsWarper(0.7), *top_k, TopPLogitsWarper(0.9)]

    def _scores(self) -> torch.Tensor:
        vocabulary = self.subject.source.config.get_text_config(decoder=True).vocab_size
        return 2 * normal((ROWS, vocabulary), self.subject.options.seed, self.subject.device)

    def _sampled(self, processors: list[Any]) -> torch.Tensor:
        """As `generate` does it."""
        seed = self.subject.options.seed + 1
        with own_randomness(seed):
            torch.cuda.manual_seed(seed)
            scores = LogitsProcessorList(processors)(None, self._scores())
            if not self.draws:
                return scores
            return torch.multinomial(torch.nn.functional.softmax(scores, dim=-1), num_samples=1)


def sampling_trials(subject: Subject) -> list[SamplingTrial]:
    sampling = sys.modules.get(f"{subject.module.__name__}.generation.sampling")
    if (fused := getattr(sampling, "with_fused_sampling", None)) is None:
        return []
    return [SamplingTrial(subject, fused, 20, draws) for draws in (False, True)]
