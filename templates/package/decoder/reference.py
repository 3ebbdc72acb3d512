"""A layer's fused steps in plain PyTorch: what the kernels must equal."""

from itertools import islice
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from .._support.projection import ABSENT, Lora, Packing, Projection, flatten
from ..mlp.reference import activate

Form = tuple[Any, Any]  # of one layer: its LoRA's gain, and its `Format`. Either may be None


class Settings(NamedTuple):
    """All that `branch` takes, apart from tensors."""

    norm: Any = None  # an `RmsNorm` or a `LayerNorm`, with no bias
    activation: Optional[str] = None
    gated: bool = False
    post_norm: Any = None  # an `RmsNorm`
    gain: float = 1.0
    autocast: Optional[torch.dtype] = None  # the dtype that the matmuls' operands are cast to


class Inputs(NamedTuple):
    """The tensors of `branch`. A backward pass uses the same fields for their gradients."""

    x: Tensor  # (..., width)
    first: tuple[Projection, ...]  # from `width`. Their outputs lie side by side
    down: Optional[Projection] = None  # from the activation's result to `outputs`
    residual: Optional[Tensor] = None  # (..., outputs)
    scale: Optional[Tensor] = None  # (width,): the weight of `norm`
    post_scale: Optional[Tensor] = None  # (outputs,): the weight of `post_norm`

    def flat(self) -> tuple[Optional[Tensor], ...]:
        """As autograd and a tape take them. The LoRAs' tensors and the packed ones come last."""
        x, first, down, residual, scale, post_scale = self
        layers = down or ABSENT, *first
        loras = [tensor for layer in layers if layer.lora for tensor in layer.lora[:3]]
        packed = [tensor for layer in layers if layer.packing for tensor in layer.packing.tensors]
        return x, residual, scale, post_scale, *flatten(layers), *loras, *packed

    def with_each_layer(self, change: Callable[[Projection], Projection]) -> "Inputs":
        """In the order that the layers run."""
        return self._replace(
            first=(*map(change, self.first),), down=self.down and change(self.down)
        )

    def forms(self) -> tuple[Form, ...]:
        """What `flat` leaves out."""
        layers = self.down or ABSENT, *self.first
        return tuple([(p.lora and p.lora.gain, p.packing and p.packing.format) for p in layers])

    @staticmethod
    def from_flat(tensors: Any, forms: tuple[Form, ...]) -> "Inputs":
        x, residual, scale, post_scale, *weights = tensors
        rest = iter(weights[2 * len(forms) :])
        loras = [None if gain is None else Lora(*[*islice(rest, 3), gain]) for gain, _ in forms]
        packings = [f and Packing(f, tuple(islice(rest, f.tensors))) for _, f in forms]
        down, *first = map(Projection, weights[::2], weights[1::2], loras, packings)
        present = None if down.weight is None and down.packing is None else down
        return Inputs(x, tuple(first), present, residual, scale, post_scale)


def branch(settings: Settings, inputs: Inputs) -> Tensor:
    """`residual + gain * post_norm(down(activation(first(norm(x)))))`. Only `first` is required."""
    return in_steps(settings, inputs, lambda norm, *tensors: norm.reference(*tensors), activate)


def in_steps(settings: Settings, inputs: Inputs, normalize: Any, activate: Any) -> Tensor:
    """`branch`, with these two functions for its norms and its activation."""
    x, first, down, residual, scale, post_scale = inputs
    if scale is not None:
        x = normalize(settings.norm, x, scale)
    x = x if settings.autocast is None else x.to(settings.autocast)
    parts = [layer.linear(x) for layer in first]
    if down is None:
        y = torch.cat(parts, dim=-1)
    elif len(parts) == 2:
        y = down.linear(activate(parts[0], settings.activation, up=parts[1]))
    else:
        y = down.linear(activate(parts[0], settings.activation, gated=settings.gated))
    if post_scale is not None:
        y = normalize(settings.post_norm, y, post_scale)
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
