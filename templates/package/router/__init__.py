"""A mixture's router after its linear layer: scores, top-k and renormalisation in one launch."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.runtime import autocast_dtype, contiguous, fall_back, needs_grad, opaque, use_kernel
from . import reference
from .reference import Routing

if backend.AVAILABLE:
    from . import kernel

__all__ = ["Routing", "can_route", "route"]

_MOST_EXPERTS = 2048  # one warp holds a token's logits


def can_route(x: Tensor, weight: Tensor, *, upcasts: bool = False) -> bool:
    """Whether a stock router's dtypes are known here. Autocast and mixed weights change them."""
    if not use_kernel(x) or autocast_dtype(x) is not None:
        return False
    return upcasts or x.dtype == weight.dtype


def route(
    logits: Tensor, bias: Optional[Tensor], routing: Routing, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """From `logits`, (tokens, experts), to weights in `dtype` and experts, each (tokens, top_k).

    The best expert comes first. `bias`, (experts,), counts for the choice but not for the weights.
    """
    if not (use_kernel(logits, bias) and logits.numel() and _fits(logits, bias, routing)):
        return reference.choose(logits, bias, routing, dtype)
    tensors = logits.contiguous(), contiguous(bias)
    if needs_grad(logits):
        return _Route.apply(*tensors, routing, dtype)
    weights, index = _route_forward(*tensors, dtype, *routing)
    return weights, index


def _fits(logits: Tensor, bias: Optional[Tensor], routing: Routing) -> bool:
    experts = logits.shape[-1]
    groups = routing.group_count()
    fits = (
        0 < routing.top_k <= experts <= _MOST_EXPERTS
        and (groups == 1 or (experts % groups == 0 and experts // groups >= routing.group_top))
        and (bias is None or bias.shape == (experts,))
    )
    return fits or fall_back(
        f"the router's kernel takes up to {_MOST_EXPERTS} experts, in equal groups"
    )


def _outputs(logits: Tensor, bias: Any, dtype: torch.dtype, top_k: int, *_: Any) -> list[Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return [logits.new_empty(shape, dtype=kind) for kind in (dtype, torch.int64)]


def _gradient(dweights: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


@opaque(_outputs)
def _route_forward(
    logits: Tensor,
    bias: Optional[Tensor],
    dtype: torch.dtype,
    top_k: int,
    score: str,
    by_logits: bool,
    normalise: Optional[bool],
    eps: float,
    scale: float,
    groups: Optional[int],
    kept_groups: Optional[int],
    group_top: int,
) -> list[Tensor]:
    routing = Routing(
        top_k, score, by_logits, bool(normalise), eps, scale, groups, kept_groups, group_top
    )
    return kernel.forward(logits, bias, routing, dtype)


@opaque(_gradient)
def _route_backward(
    dweights: Tensor,
    logits: Tensor,
    index: Tensor,
    score: str,
    normalise: Optional[bool],
    eps: float,
    scale: float,
) -> Tensor:
    routing = Routing(index.shape[-1], score, normalise=bool(normalise), eps=eps, scale=scale)
    return kernel.backward(dweights.contiguous(), logits, index, routing)


def _weights_again(
    logits: Tensor, bias: Any, index: Tensor, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """The reference keeps the kernel's choice, since a tie could go either way."""
    return reference.weigh(logits, index, routing, dtype)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Optional[Tensor], routing: Routing, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        weights, index = _route_forward(logits, bias, dtype, *routing)
        ctx.save_for_backward(logits, bias, index)
        ctx.settings = routing, dtype
        return weights, index

    @staticmethod
    @backward_or_reference(_weights_again)
    def backward(ctx: Any, dweights: Tensor, _: Any) -> tuple[Optional[Tensor], ...]:
        (logits, _, index), routing = ctx.saved_tensors, ctx.settings[0]
        steps = routing.score, routing.normalise, routing.eps, routing.scale
        return _route_backward(dweights, logits, index, *steps), None, None, None
