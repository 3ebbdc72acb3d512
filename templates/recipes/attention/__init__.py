"""What precedes attention, in one launch: heads are split, q and k normed and rotated."""

from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import backend
from ..runtime import contiguous, fall_back, is_unhooked, needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import kernel


def split_heads(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: list[int],
    q_norm: Optional[nn.Module] = None,
    k_norm: Optional[nn.Module] = None,
    eps: float = 0.0,
    *,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as (batch, heads, tokens, size), from a projection with so many `heads` of each.

    The norms are RMSNorms that scale by `offset + weight`, over each head or over all of them.
    """
    q_weight = k_weight = None
    if q_norm is not None and k_norm is not None:
        if is_unhooked(q_norm) and is_unhooked(k_norm):
            q_weight, k_weight = q_norm.weight, k_norm.weight
        else:
            qkv = _call_norms(qkv, heads, q_norm, k_norm)
    if use_kernel(qkv, cos, sin, q_weight, k_weight) and _fits(qkv, cos, sin, heads):
        tensors = [contiguous(tensor) for tensor in (qkv, cos, sin, q_weight, k_weight)]
        if needs_grad(*tensors):
            q, k, v = _Heads.apply(*tensors, heads, eps, offset)
        elif heads[2]:  # `rope` has no v, and its callers may count on the stock strides of k
            q, k, v = _heads_forward(*tensors, heads, eps, offset, True)
            return q.transpose(1, 2), k, v
        else:
            q, k, v = _split(*tensors, heads, eps, offset)
    else:
        q, k, v = reference.split_heads(qkv, cos, sin, q_weight, k_weight, heads, eps, offset)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _call_norms(qkv: Tensor, heads: list[int], q_norm: nn.Module, k_norm: nn.Module) -> Tensor:
    size = qkv.shape[-1] // sum(heads)
    q, k, v = qkv.split([count * size for count in heads], dim=-1)
    if q_norm.weight.shape[0] == size:
        q, k = q.unflatten(-1, (-1, size)), k.unflatten(-1, (-1, size))
    return torch.cat([q_norm(q).flatten(2).to(v), k_norm(k).flatten(2).to(v), v], dim=-1)


def _fits(qkv: Tensor, cos: Tensor, sin: Tensor, heads: list[int]) -> bool:
    batch, tokens, width = qkv.shape
    if needs_grad(cos, sin):
        return fall_back("the rotary kernel has no gradient for its angles")
    fits = (
        cos.shape == sin.shape
        and cos.shape[:-1] in ((1, tokens), (batch, tokens))
        and cos.shape[-1] % 2 == 0
        and width % sum(heads) == 0
        and cos.shape[-1] <= width // sum(heads)
    )
    return fits or fall_back("the rotary kernel takes one row of angles for each token")


def _split(qkv: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k = _heads_forward(qkv, *rest, False)
    heads = rest[4]
    return q, k, qkv.view(*q.shape[:2], sum(heads), q.shape[3])[:, :, heads[0] + heads[1] :]


def _outputs(qkv: Tensor, *rest: Any) -> list[Tensor]:
    return kernel.empty_outputs(qkv, heads=rest[4], for_cache=rest[-1])


def _gradients(grads: list[Tensor], *inputs: Any) -> list[Tensor]:
    batch, tokens, _, size = grads[0].shape
    dqkv = grads[0].new_empty((batch, tokens, size * sum(grad.shape[2] for grad in grads)))
    return [dqkv, *(torch.empty_like(weight) for weight in inputs[3:5] if weight is not None)]


@opaque(_outputs)
def _heads_forward(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    heads: list[int],
    eps: float,
    offset: float,
    for_cache: bool,
) -> list[Tensor]:
    return kernel.forward(qkv, cos, sin, q_weight, k_weight, tuple(heads), eps, offset, for_cache)


@opaque(_gradients)
def _heads_backward(
    grads: list[Tensor],
    qkv: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    q_weight: Optional[Tensor],
    k_weight: Optional[Tensor],
    eps: float,
    offset: float,
) -> list[Tensor]:
    grads = [grad.contiguous() for grad in grads]
    return kernel.backward(grads, qkv, cos, sin, q_weight, k_weight, eps, offset)


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Optional[Tensor],
        k_weight: Optional[Tensor],
        heads: list[int],
        eps: float,
        offset: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = _split(qkv, cos, sin, q_weight, k_weight, heads, eps, offset)
        ctx.variant = eps, offset
        # Only a norm needs its input again. Without one, a view of v mustn't keep all of it alive.
        ctx.save_for_backward(None if q_weight is None else qkv, cos, sin, q_weight, k_weight)
        return q, k, v.clone() if q_weight is None or torch.compiler.is_compiling() else v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Optional[Tensor], ...]:
        dqkv, *dweights = _heads_backward([dq, dk, dv], *ctx.saved_tensors, *ctx.variant)
        return dqkv, None, None, *(dweights or (None, None)), None, None, None
