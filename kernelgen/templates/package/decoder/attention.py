"""Attention for one new token, in place of Transformers' `sdpa`, or of eager with sinks."""

from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.runtime import needs_grad, opaque, use_kernel

if backend.AVAILABLE:
    from . import attention_kernel as kernel

_SDPA = "transformers.integrations.sdpa_attention"
# The arguments that don't change what `sdpa` computes for one token. The mask holds the window.
_HARMLESS = ("scaling", "sliding_window", "position_ids", "use_cache", "is_causal")
_WIDEST_HEAD, _LARGEST_GROUP = 256, 64


def attend(
    function: Callable[..., Any],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attention_mask: Optional[Tensor],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What the model's attention `function` gives for these arguments."""
    if (
        q.shape[2] == 1
        and getattr(function, "__module__", None) == _SDPA
        and not args
        and _are_harmless(kwargs)
        and _fits(q, k, v, attention_mask, torch.bool)
    ):
        return _attend_one(q, k, v, attention_mask, None, _scaling(q, kwargs)), None
    return function(module, q, k, v, attention_mask, *args, **kwargs)


def attend_with_sinks(
    eager: Callable[..., Any],
    function: Callable[..., Any],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attention_mask: Optional[Tensor],
    *args: Any,
    s_aux: Optional[Tensor],
    **kwargs: Any,
) -> Any:
    """`attend` for a model whose `eager` function adds a logit, `s_aux`, to each softmax."""
    if (
        q.shape[2] == 1
        and function is eager
        and not args
        and _are_harmless(kwargs)
        and s_aux is not None
        and s_aux.shape == q.shape[1:2]
        and not needs_grad(s_aux, attention_mask)
        and use_kernel(s_aux)
        and _fits(q, k, v, attention_mask, q.dtype)
    ):
        return _attend_one(q, k, v, attention_mask, s_aux, _scaling(q, kwargs)), None
    return function(module, q, k, v, attention_mask, *args, s_aux=s_aux, **kwargs)


def _scaling(q: Tensor, kwargs: dict[str, Any]) -> float:
    scaling = kwargs.get("scaling")
    return q.shape[3] ** -0.5 if scaling is None else float(scaling)


def _are_harmless(kwargs: dict[str, Any]) -> bool:
    for name, value in kwargs.items():
        if name in _HARMLESS or value is None:
            continue
        if type(value) not in (bool, int, float) or value:
            return False
    return True


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Any, mask_dtype: torch.dtype) -> bool:
    batch, heads, _, size = q.shape
    _, key_heads, length, _ = shape = k.shape
    return (
        shape == v.shape == (batch, key_heads, length, size)
        and batch * length > 0
        and size <= _WIDEST_HEAD
        and heads % key_heads == 0
        and heads // key_heads <= _LARGEST_GROUP
        and q.dtype == k.dtype == v.dtype
        and (mask is None or _is_one_row(mask, mask_dtype, batch, length))
        and not needs_grad(q, k, v)
        and not torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu")
        and use_kernel(q, k, v)
    )


def _is_one_row(mask: Any, dtype: torch.dtype, batch: int, length: int) -> bool:
    return (
        type(mask) is Tensor
        and mask.dtype == dtype
        and mask.shape[1:] == (1, 1, length)
        and (mask.shape[0] == 1 or mask.shape[0] == batch)
    )


def _output(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((q.shape[0], 1, q.shape[1], q.shape[3]))


@opaque(_output)
def _attend_one(
    q: Tensor, k: Tensor, v: Tensor, mask: Optional[Tensor], sinks: Optional[Tensor], scaling: float
) -> Tensor:
    return kernel.forward(q, k, v, mask, scaling, sinks)
