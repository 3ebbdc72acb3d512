"""What a batch norm does in `train()` beside its result, which a kernel gives."""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def track_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    """`mean` and the unbiased `variance` are the batch's, in float32."""
    norm.num_batches_tracked.add_(1)
    share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    for running, found in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.copy_(running.to(found.dtype) * (1 - share) + found * share)
