"""From a merged projection to rotated heads in plain PyTorch: what the kernel must equal."""

from typing import Optional

import torch
from torch import Tensor

from ..norm.reference import norm


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding of `x`, (batch, tokens, heads, size), as far as `cos` is wide."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    half = cos.shape[-1] // 2
    first, second, rest = wide.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    turned = torch.cat([first, second], -1) * cos[:, :, None]
    turned = turned + torch.cat([-second, first], -1) * sin[:, :, None]
    return torch.cat([turned, rest], -1).to(x.dtype)


def split_heads(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    heads: list[int],
    eps: float = 0.0,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unflatten(-1, (sum(heads), -1)).split(heads, dim=2)
    q, k = (
        x if weight is None else _norm(x, weight, eps, offset)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def _norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Over each head, or over all of them, as the weight is wide."""
    rows = x if weight.shape[0] == x.shape[-1] else x.flatten(2)
    return norm(rows, weight, None, eps, offset=offset).reshape(x.shape)
