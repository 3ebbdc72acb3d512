"""RMSNorm in plain PyTorch: what the kernel must equal, and what runs on a CPU."""

from typing import Optional

import torch
from torch import Tensor


def rms_norm(
    x: Tensor, weight: Optional[Tensor], eps: float, offset: float = 0.0, cast_first: bool = False
) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    wide = y.dtype
    if cast_first:
        y = y.to(x.dtype).to(wide)
    if weight is not None:
        y = y * (offset + weight.to(wide))
    return y.to(result_dtype(x, weight, cast_first))


def result_dtype(x: Tensor, weight: Optional[Tensor], cast_first: bool) -> torch.dtype:
    """With `cast_first`, a wider weight widens the result, as float32 does under autocast."""
    if cast_first and weight is not None and weight.dtype != x.dtype:
        return torch.promote_types(x.dtype, weight.dtype)
    return x.dtype
