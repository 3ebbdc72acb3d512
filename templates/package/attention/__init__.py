"""The steps before attention, in one launch: split the heads, then norm and rotate q and k."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.replay import replayed
from .._support.runtime import fall_back, needs_grad, opaque, use_kernel
from .._support.slot import Slot
from . import reference

if backend.AVAILABLE:
    from . import kernel


def split_heads(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: list[int],
    q_weight: Optional[Tensor] = None,
    k_weight: Optional[Tensor] = None,
    eps: float = 0.0,
    *,
    offset: float = 0.0,
    pairs: str = "halves",
    angles: str = "columns",
    gated: bool = False,
    into: Optional[Slot] = None,
) -> tuple[Tensor, ...]:
    """From `qkv`, (batch, tokens, width), to q, k and v as (batch, heads, tokens, size).

    `cos` and `sin` are (batch or 1, tokens, angles), and `heads` holds the number of q, k and v
    heads. The weights are those of RMSNorms that scale by `offset + weight`: (size,) for a norm of
    each head, or (heads * size,) for one of all heads together. `pairs` and `angles` are among
    `reference.PAIRS` and `reference.ANGLES`.

    With `gated`, each q head is followed by a gate of its size, and `heads[0]` counts both. The
    gates are then a fourth result, as (batch, tokens, width).

    k and v may be written `into` a cache, whose buffers are then returned in their place.
    """
    tensors: Any = qkv, cos, sin, q_weight, k_weight
    settings = heads, eps, offset, pairs, angles, gated
    if use_kernel(*tensors) and _fits(qkv, cos, sin, heads, angles):
        tensors = [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
        if needs_grad(*tensors):
            q, k, v, *gate = _Heads.apply(*tensors, *settings)
        else:
            if into is not None and _fits_slot(into, qkv, heads):
                rest: Any = tuple(heads), eps, (offset, pairs, angles, gated), True, into
                q, k, v, *gate = kernel.forward(*tensors, *rest)
            else:
                q, k, v, *gate = _heads_forward(*tensors, *settings, True)
            return (q, k, v, gate[0].flatten(2)) if gated else (q, k, v)
    else:
        q, k, v, *gate = reference.split_heads(qkv, cos, sin, q_weight, k_weight, *settings)
    return *[part.transpose(1, 2) for part in (q, k, v)], *[part.flatten(2) for part in gate]


def angles_fit(cos: Tensor, sin: Tensor, angles: str, batch: int, tokens: int, size: int) -> bool:
    """Whether a kernel can rotate heads of `size` by these angles."""
    if needs_grad(cos, sin):
        return fall_back("the rotary kernel has no gradient for its angles")
    shape, width = cos.shape, reference.rotary_width(cos, angles)
    fits = (
        shape == sin.shape
        and len(shape) == 3
        and shape[1] == tokens
        and (shape[0] == 1 or shape[0] == batch)
        and width % 2 == 0
        and 0 < width <= size
    )
    return fits or fall_back("the rotary kernel takes one row of angles for each token")


def _fits(qkv: Tensor, cos: Tensor, sin: Tensor, heads: list[int], angles: str) -> bool:
    batch, tokens, width = qkv.shape
    if width % sum(heads):
        raise ValueError(f"A projection of width {width} doesn't hold {heads} heads of one size.")
    return angles_fit(cos, sin, angles, batch, tokens, width // sum(heads))


def _fits_slot(slot: Slot, qkv: Tensor, heads: list[int]) -> bool:
    batch, tokens, width = qkv.shape
    shape = batch, heads[1], slot.keys.shape[2], width // sum(heads)
    is_alike = all(buffer.shape == shape and buffer.dtype == qkv.dtype for buffer in slot[:2])
    return tokens == 1 and heads[1] == heads[2] and is_alike


def _outputs(qkv: Tensor, *rest: Any) -> list[Tensor]:
    return kernel.empty_outputs(qkv, heads=rest[4], gated=rest[-2], for_cache=rest[-1])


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
    pairs: str,
    angles: str,
    gated: bool,
    for_cache: bool,
) -> list[Tensor]:
    variant = offset, pairs, angles, gated
    return _forward((tuple(heads), eps, variant, for_cache), qkv, cos, sin, q_weight, k_weight)


@replayed
def _forward(settings: tuple, *tensors: Any) -> list[Tensor]:
    return kernel.forward(*tensors, *settings)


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
    pairs: str,
    angles: str,
    gated: bool,
) -> list[Tensor]:
    variant = offset, pairs, angles, gated
    return _backward((eps, variant), *grads, qkv, cos, sin, q_weight, k_weight)


@replayed
def _backward(settings: tuple, *tensors: Any) -> list[Tensor]:
    return kernel.backward([grad.contiguous() for grad in tensors[:-5]], *tensors[-5:], *settings)


class _Heads(torch.autograd.Function):
    """Takes the arguments of `reference.split_heads`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        qkv, cos, sin, q_weight, k_weight, heads = inputs[:6]
        q, k, *gate = _heads_forward(*inputs, False)
        v = qkv.view(*q.shape[:2], sum(heads), q.shape[3])[:, :, heads[0] + heads[1] :]
        ctx.settings = inputs[5:]
        # Only the norms need the values of qkv in backward. Without them, a placeholder is saved
        # and v is copied, so that qkv can be freed.
        kept = qkv.new_empty(()).expand(qkv.shape) if q_weight is None else qkv
        ctx.save_for_backward(kept, cos, sin, q_weight, k_weight)
        return q, k, v.clone() if q_weight is None or torch.compiler.is_compiling() else v, *gate

    @staticmethod
    @backward_or_reference(reference.split_heads)
    def backward(ctx: Any, *grads: Tensor) -> tuple[Optional[Tensor], ...]:
        qkv, cos, sin, q_weight, k_weight = ctx.saved_tensors
        tensors = None if q_weight is None else qkv, cos, sin, q_weight, k_weight
        dqkv, *dweights = _heads_backward(list(grads), *tensors, *ctx.settings[1:])
        return dqkv, None, None, *(dweights or (None, None)), *[None] * len(ctx.settings)
