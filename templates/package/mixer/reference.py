"""A mixer's fused steps in plain PyTorch: what the kernels must equal.

They compute in float32 at least, and give the projection's dtype.
"""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from ..mlp.reference import activate
from .span import Parts

GATES = {"silu": lambda x: F.silu(x), "sigmoid": lambda x: torch.sigmoid(x)}


class Norm(NamedTuple):
    """An RMSNorm of each `size` values, times a gate. Its weight may span several of those."""

    size: int
    eps: float
    gate: str = "silu"  # one of `GATES`
    gate_first: bool = False


def convolve(
    projected: Tensor,  # (batch, tokens, width)
    weight: Tensor,  # (channels, 1, taps)
    bias: Optional[Tensor],
    window: Optional[Tensor],  # (batch, channels, taps): the inputs of the tokens before
    sequences: Optional[Tensor],  # (batch, tokens): which packed sequence each token is of
    mask: Optional[Tensor],  # (batch, tokens), which multiplies the result
    parts: Parts,
) -> tuple[Tensor, ...]:
    """The convolved parts as (batch, tokens, width), and the others as `Span.of` gives them."""
    x, taps = _wide(torch.cat(parts.input_of(projected), -1)), weight.shape[-1]
    tokens = x.shape[1]
    x = F.pad(x, (0, 0, taps, 0)) if window is None else torch.cat([window.mT, x], 1)
    y: Any = 0 if bias is None else bias
    for back in range(taps):
        earlier = x[:, taps - back :][:, :tokens]
        if sequences is not None:
            is_same = sequences == sequences.roll(back, 1)
            earlier = torch.where(is_same[..., None], earlier, 0)
        y = y + earlier * weight[:, 0, -1 - back]
    y = y if parts.activation is None else activate(y, parts.activation)
    y = (y if mask is None else y * mask[..., None]).to(projected.dtype)
    convolved = y.split([span.width for span in parts.convolved], -1)
    return *convolved, *(span.of(projected) for span in parts.others)


def slide(projected: Tensor, window: Tensor, count: Optional[Tensor], parts: Parts) -> None:
    """Take one token into the window, and count it."""
    newest = torch.cat(parts.input_of(projected), -1).mT
    window.copy_(torch.cat([window[..., 1:], newest], -1))
    if count is not None:
        count.add_(1)


def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """`y` is (batch, tokens, width), and `gate` is (batch, tokens, runs, run)."""
    x, opening = _wide(y), GATES[norm.gate](_wide(gate.flatten(2)))
    x = (x * opening if norm.gate_first else x).unflatten(-1, (-1, norm.size))
    x = (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).flatten(2)
    x = x * weight.repeat(x.shape[-1] // weight.numel())
    return (x if norm.gate_first else x * opening).to(gate.dtype)


def delta_gates(
    b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, beta_scale: float
) -> tuple[Tensor, Tensor]:
    """How much each head writes, and the log of how much it keeps: both (batch, tokens, heads)."""
    beta = (beta_scale * _wide(b.flatten(2)).sigmoid()).to(b.dtype)
    return beta, -_wide(a_log).exp() * F.softplus(_wide(a.flatten(2)) + dt_bias)


def delta_step(
    projected: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    window: Tensor,
    state: Tensor,  # (batch, heads, key size, value size), updated in place
    a_log: Tensor,
    dt_bias: Tensor,
    parts: Parts,
    beta_scale: float,
) -> Tensor:
    """One token of the gated delta rule, as (batch, 1, heads * value size)."""
    q, k, v, _, b, a = convolve(_wide(projected), weight, bias, window, None, None, parts)
    beta, decay = (g[:, 0, :, None] for g in delta_gates(b, a, a_log, dt_bias, beta_scale))
    batch, heads, size, _ = state.shape
    q, k = (_for_each_head(x, heads, size) for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    new = state * decay.exp()[..., None]
    change = beta * (v.view(batch, heads, -1) - (new * k[..., None]).sum(2))
    new = new + k[..., None] * change[:, :, None]
    state.copy_(new)
    return ((new * q[..., None]).sum(2) * size**-0.5).view(batch, 1, -1).to(projected.dtype)


def mamba2_step(
    projected: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    window: Tensor,
    state: Tensor,  # (batch, heads, head size, state size), updated in place
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,  # (heads,): Mamba's D
    parts: Parts,
) -> Tensor:
    """One token of Mamba-2's recurrence, as (batch, 1, heads * head size)."""
    x, b, c, _, dt = convolve(_wide(projected), weight, bias, window, None, None, parts)
    batch, heads, _, size = state.shape
    b, c = (_for_each_head(part, heads, size)[:, :, None] for part in (b, c))
    x, dt = x.view(batch, heads, -1), F.softplus(dt.flatten(1) + dt_bias)
    decay = torch.exp(-_wide(a_log).exp() * dt)
    new = state * decay[..., None, None] + (x * dt[..., None])[..., None] * b
    state.copy_(new)
    return ((new * c).sum(-1) + x * skip[:, None]).view(batch, 1, -1).to(projected.dtype)


def _for_each_head(shared: Tensor, heads: int, size: int) -> Tensor:
    """From (batch, 1, groups * size) to (batch, heads, size)."""
    by_group = shared.view(shared.shape[0], -1, size)
    return by_group.repeat_interleave(heads // by_group.shape[1], 1)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
