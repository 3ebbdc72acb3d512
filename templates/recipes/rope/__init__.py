"""The rotary embedding of q and k, on the kernel that splits heads."""

import torch
from torch import Tensor

from ..attention import split_heads


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """`head_dim` is the dimension of q and k that counts heads: 1, or 2 if tokens come first."""
    q, k = q.movedim(head_dim, 2), k.movedim(head_dim, 2)
    both = torch.cat([q, k], dim=2).flatten(2)
    q, k, _ = split_heads(both, cos, sin, [q.shape[2], k.shape[2], 0])
    return q.movedim(1, head_dim), k.movedim(1, head_dim)
