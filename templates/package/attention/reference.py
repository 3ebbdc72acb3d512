"""From a merged projection to rotated heads in plain PyTorch: what the kernel must equal."""

from typing import Optional

import torch
from torch import Tensor

# Where the two elements of a pair lie. "unzipped" reads neighbours and writes halves, as DeepSeek.
PAIRS = ("halves", "adjacent", "unzipped")
# What a row of cos or sin holds: an angle for each column, for each pair, or for each pair twice.
ANGLES = ("columns", "pairs", "first-half")


def rotary_width(cos: Tensor, angles: str) -> int:
    """How many of a head's columns are rotated. The rest pass through."""
    return 2 * cos.shape[-1] if angles == "pairs" else cos.shape[-1]


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, pairs: str = "halves", angles: str = "columns"
) -> Tensor:
    """The rotary embedding of `x`, (batch, tokens, heads, size)."""
    width = rotary_width(cos, angles)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    rotary, rest = wide.split([width, x.shape[-1] - width], dim=-1)
    first, second = _apart(rotary, adjacent=pairs != "halves")
    (cos_1, cos_2), (sin_1, sin_2) = (
        _apart(t, adjacent=pairs == "adjacent")
        if angles == "columns"
        else 2 * [t[..., : width // 2]]
        for t in (cos.unsqueeze(-2), sin.unsqueeze(-2))
    )
    turned = [first * cos_1 - second * sin_1, second * cos_2 + first * sin_2]
    if pairs == "adjacent":
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([*turned, rest], -1).to(x.dtype)


def split_heads(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    heads: list[int],
    eps: float = 0.0,
    offset: float = 0.0,
    pairs: str = "halves",
    angles: str = "columns",
    gated: bool = False,
) -> tuple[Tensor, ...]:
    """q, k and v as (batch, tokens, heads, size), and with `gated` the gate in the shape of q."""
    q, k, v = qkv.unflatten(-1, (sum(heads), -1)).split(heads, dim=2)
    q, *gate = (q[:, :, 0::2], q[:, :, 1::2]) if gated else (q,)
    q, k = (
        rotate(x if weight is None else _norm(x, weight, eps, offset), cos, sin, pairs, angles)
        for x, weight in ((q, q_weight), (k, k_weight))
    )
    return q, k, v, *gate


def _apart(x: Tensor, adjacent: bool) -> list[Tensor]:
    half = x.shape[-1] // 2
    return [x[..., 0::2], x[..., 1::2]] if adjacent else [x[..., :half], x[..., half:]]


def _norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """RMSNorm over each head, or over all heads together if the weight is that wide."""
    rows = x if weight.shape[0] == x.shape[-1] else x.flatten(2)
    rows = rows.to(torch.promote_types(x.dtype, torch.float32))
    unit = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return (unit * (offset + weight.to(unit.dtype))).to(x.dtype).reshape(x.shape)
