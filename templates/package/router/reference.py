"""A router's choice in plain PyTorch: what the kernels must equal."""

from typing import NamedTuple, Optional

import torch
from torch import Tensor


class Routing(NamedTuple):
    """How logits become a choice of experts, and their weights."""

    top_k: int
    score: str = "softmax"  # or "sigmoid"
    by_logits: bool = True  # whether experts are ranked by their logits, or by their scores
    normalise: bool = True  # whether the chosen scores are divided by their sum
    eps: float = 0.0  # which is added to that sum
    scale: float = 1.0
    # Experts are chosen from the best groups only. A group counts by its best one or two.
    groups: Optional[int] = None
    kept_groups: Optional[int] = None
    group_top: int = 2

    def group_count(self) -> int:
        """One, unless some groups are dropped."""
        groups = self.groups or 1
        return groups if 0 < (self.kept_groups or 0) < groups else 1


def choose(
    logits: Tensor, bias: Optional[Tensor], routing: Routing, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The weights, in `dtype`, and the experts. `bias` sways the choice, but not the weights."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    merit = logits if routing.by_logits else scores(logits, routing)
    if bias is not None:
        merit = merit + bias
    if routing.group_count() > 1:
        grouped = merit.unflatten(-1, (routing.group_count(), -1))
        worth = grouped.topk(routing.group_top).values.sum(-1)
        best = worth.topk(routing.kept_groups or 1).indices
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
        merit = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(-2)
    index = merit.topk(routing.top_k).indices
    return weigh(logits, index, routing, dtype), index


def weigh(logits: Tensor, index: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    weights = scores(logits, routing).gather(-1, index)
    if routing.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    return (weights * routing.scale).to(dtype)


def scores(logits: Tensor, routing: Routing) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
