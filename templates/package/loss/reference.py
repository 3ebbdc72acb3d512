"""The loss in plain PyTorch: what the kernel is tested against, and what runs where it can't."""

from typing import Optional

import torch
from torch import Tensor
from torch.nn import functional as F


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    targets: Tensor,
    ignore_index: int = -100,
    scale: float = 1.0,
    cap: Optional[float] = None,
) -> Tensor:
    logits = F.linear(hidden, weight, bias)
    logits = scale * logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    return F.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum")
