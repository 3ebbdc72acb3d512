"""The rotary embedding of q and k, in one launch."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.runtime import needs_grad, opaque, use_kernel
from ..attention import angles_fit, reference

if backend.AVAILABLE:
    from . import kernel


def rope(
    q: Tensor,
    k: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    head_dim: int,
    *,
    pairs: str = "halves",
    angles: str = "columns",
) -> tuple[Tensor, ...]:
    """The rotated q and k, or q alone if there is no k. The batch dimension may be absent.

    `head_dim` is the dimension of q and k that counts heads: 1, or 2 if batch and tokens come
    first. `pairs` and `angles` are among `reference.PAIRS` and `reference.ANGLES`.
    """
    if q.ndim == 3:
        batched = q[None], None if k is None else k[None]
        parts = rope(*batched, cos, sin, head_dim % 3 + 1, pairs=pairs, angles=angles)
        return tuple(part[0] for part in parts)
    if cos.ndim == 2:
        cos, sin = cos[None], sin[None]
    q, k = q.movedim(head_dim, 2), None if k is None else k.movedim(head_dim, 2)
    if not (use_kernel(q, k, cos, sin) and _fits(q, k, cos, sin, angles)):
        parts = _reference(q, k, cos, sin, pairs, angles)
    elif needs_grad(q, k):
        parts = _Rope.apply(q, k, cos, sin, pairs, angles)
    else:
        parts = _rotate(q, k, cos, sin, pairs, angles, False)
    return tuple(part.movedim(2, head_dim) for part in parts)


def _fits(q: Tensor, k: Optional[Tensor], cos: Tensor, sin: Tensor, angles: str) -> bool:
    batch, tokens, _, size = q.shape
    alike = k is None or k.shape == (batch, tokens, k.shape[2], size)
    return alike and angles_fit(cos, sin, angles, batch, tokens, size)


def _reference(q: Tensor, k: Optional[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return tuple(reference.rotate(x, *rest) for x in (q, k) if x is not None)


def _outputs(q: Tensor, k: Optional[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k) if x is not None]


@opaque(_outputs)
def _rotate(
    q: Tensor,
    k: Optional[Tensor],
    cos: Tensor,
    sin: Tensor,
    pairs: str,
    angles: str,
    backward: bool,
) -> list[Tensor]:
    return kernel.rotate(q, k, cos, sin, pairs, angles, backward)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Optional[Tensor], cos: Tensor, sin: Tensor, pairs: str, angles: str
    ) -> tuple[Tensor, ...]:
        # The op is linear, so backward needs only the shapes of q and k.
        shapes = [None if x is None else x.new_empty(()).expand(x.shape) for x in (q, k)]
        ctx.save_for_backward(*shapes, cos, sin)
        ctx.settings = pairs, angles
        return tuple(_rotate(q, k, cos, sin, pairs, angles, False))

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dq: Tensor, dk: Optional[Tensor] = None) -> tuple[Optional[Tensor], ...]:
        grads = _rotate(dq, dk, *ctx.saved_tensors[2:], *ctx.settings, True)
        return grads[0], None if dk is None else grads[1], None, None, None, None
