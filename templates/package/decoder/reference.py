"""A layer's fused steps in plain PyTorch: what the kernels must equal."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from ..layer_norm.reference import layer_norm
from ..mlp.reference import activate

Variant = tuple[float, float, bool]  # a norm's eps, offset and cast_first
NO_NORM = (0.0, 0.0, False)


class Settings(NamedTuple):
    norm: Variant = NO_NORM
    activation: Optional[str] = None
    gated: bool = False
    post_norm: Variant = NO_NORM
    gain: float = 1.0
    centered: bool = False  # whether `norm` is a LayerNorm, with no bias. `post_norm` never is


def normalize(x: Tensor, weight: Tensor, variant: Variant, centered: bool = False) -> Tensor:
    eps, offset, cast_first = variant
    return layer_norm(x, weight, None, eps, centered, offset, cast_first)


def branch(
    settings: Settings,
    x: Tensor,
    residual: Optional[Tensor],
    *weights: Any,
    norm: Any = normalize,
    activate: Any = activate,
) -> Tensor:
    """`residual + gain * post_norm(down(activation(first(norm(x)))))`. Only `first` is required.

    `weights` are those of the two norms, the weight and the bias of `down`, and then those of each
    first layer. The first layers' outputs lie side by side.
    """
    scale, post_scale, down, down_bias, *first = weights
    if scale is not None:
        x = norm(x, scale, settings.norm, settings.centered)
    parts = [F.linear(x, *layer) for layer in zip(first[::2], first[1::2])]
    if settings.activation is None:
        y = torch.cat(parts, dim=-1)
    elif len(parts) == 2:
        y = F.linear(activate(parts[0], settings.activation, up=parts[1]), down, down_bias)
    else:
        y = F.linear(activate(parts[0], settings.activation, gated=settings.gated), down, down_bias)
    if post_scale is not None:
        y = norm(y, post_scale, settings.post_norm)
    return y if residual is None else residual + settings.gain * y


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Optional[Tensor],
    scaling: float,
    sinks: Optional[Tensor] = None,
    causal: bool = False,
) -> Tensor:
    """Takes (batch, heads, tokens, size), and gives (batch, tokens, heads, size).

    `sinks` adds one logit to each head's softmax. The mask is then added to the scores.
    """
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    if sinks is None:
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scaling)
        return y.transpose(1, 2)
    scores = q @ k.mT * scaling + (0 if mask is None else mask)
    logits = torch.cat([scores, sinks.to(scores)[:, None, None].expand_as(scores[..., :1])], -1)
    return (logits.softmax(-1)[..., :-1] @ v).transpose(1, 2)
