"""Attention in place of Transformers' `sdpa`, and for one new token of eager with sinks."""

from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.replay import called_at_each_replay, replayed
from .._support.runtime import autocasts, needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import attention_kernel as kernel
    from . import mask_kernel, sequence_kernel

_SDPA = "transformers.integrations.sdpa_attention"
# The arguments that are heeded here, or that `sdpa` ignores. The mask holds the window.
_HARMLESS = {"scaling", "is_causal", "sliding_window", "position_ids", "use_cache", "return_dict"}
_HARMLESS |= {"num_items_in_batch", "shift_labels", "output_hidden_states", "output_router_logits"}
_WIDEST_HEAD, _LARGEST_GROUP = 256, 64


@called_at_each_replay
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
    mask = attention_mask
    if getattr(function, "__module__", None) == _SDPA and not args and _are_harmless(kwargs):
        training = needs_grad(q, k, v)
        if q.shape[2] == 1:
            if not training and _fits(q, k, v, mask, torch.bool):
                return _attend_one(q, k, v, mask, None, _scaling(q, kwargs)), None
        elif (
            _is_default_sdpa(q)
            and _fits(q, k, v, mask, torch.bool)
            and sequence_kernel.beats_sdpa(q, k, mask is not None, training)
        ):
            causal = kwargs.get("is_causal")
            causal = getattr(module, "is_causal", True) if causal is None else causal
            return attend_many(q, k, v, mask, _scaling(q, kwargs), bool(causal)), None
    return function(module, q, k, v, mask, *args, **kwargs)


def attend_many(
    q: Tensor, k: Tensor, v: Tensor, mask: Optional[Tensor], scaling: float, causal: bool
) -> Tensor:
    """`reference.attend` with a boolean mask. `causal` counts only if there is none."""
    settings = scaling, causal and mask is None
    if needs_grad(q, k, v):
        return _apply(q, k, v, mask, settings)
    return _forward((*settings, False), q, k, v, mask)[0]


@called_at_each_replay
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
        and not needs_grad(q, k, v, s_aux, attention_mask)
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


def _is_default_sdpa(q: Tensor) -> bool:
    """Whether this is eager, and nobody has replaced PyTorch's function or chosen its back end.

    Context parallelism replaces it, to reach the keys of the other ranks.
    """
    return (
        not torch.compiler.is_compiling()
        and F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        and not torch.overrides.has_torch_function_unary(q)
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.backends.cuda.math_sdp_enabled()
    )


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Any, mask_dtype: torch.dtype) -> bool:
    batch, heads, tokens, size = q.shape
    _, key_heads, length, _ = shape = k.shape
    return (
        shape == v.shape == (batch, key_heads, length, size)
        and batch * tokens * length > 0
        and size <= _WIDEST_HEAD
        and heads % key_heads == 0
        and heads // key_heads <= _LARGEST_GROUP
        and q.dtype == k.dtype == v.dtype
        and (mask is None or _is_for_all_heads(mask, mask_dtype, batch, tokens, length))
        and not autocasts(q)
        and use_kernel(q, k, v)
    )


def _is_for_all_heads(mask: Any, dtype: torch.dtype, batch: int, tokens: int, length: int) -> bool:
    return (
        type(mask) is Tensor
        and mask.dtype == dtype
        and mask.shape[1:] == (1, tokens, length)
        and (mask.shape[0] == 1 or mask.shape[0] == batch)
    )


def _output(q: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((q.shape[0], 1, q.shape[1], q.shape[3]))


@opaque(_output)
def _attend_one(
    q: Tensor, k: Tensor, v: Tensor, mask: Optional[Tensor], sinks: Optional[Tensor], scaling: float
) -> Tensor:
    return kernel.forward(q, k, v, mask, scaling, sinks)


@replayed
def _forward(settings: tuple, q: Tensor, k: Tensor, v: Tensor, mask: Optional[Tensor]) -> tuple:
    """`settings` are `scaling`, `causal`, and whether a backward pass follows."""
    by_query, by_key = (None, None) if mask is None else mask_kernel.pack(mask, settings[2])
    y, logsum = sequence_kernel.forward(q, k, v, by_query, *settings)
    return y, by_query, by_key, logsum


@replayed
def _backward(settings: tuple, *tensors: Any) -> tuple[Optional[Tensor], ...]:
    return *sequence_kernel.backward(*tensors, *settings), None, None


def _reference(q: Tensor, k: Tensor, v: Tensor, by_query: Optional[Tensor], *rest: Any) -> Tensor:
    *_, scaling, causal = rest
    mask = None if by_query is None else mask_kernel.unpack(by_query, k.shape[2])
    return reference.attend(q, k, v, mask, scaling, causal=causal)


class _Attention(torch.autograd.Function):
    """Takes q, k, v, the mask, and a pair of `scaling` and `causal`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        q, k, v, mask, ctx.settings = inputs
        y, by_query, by_key, logsum = _forward((*ctx.settings, True), q, k, v, mask)
        # Detached, since `backward_or_reference` takes no output.
        ctx.save_for_backward(q, k, v, by_query, by_key, y.detach(), logsum)
        return y

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        return _backward(ctx.settings, dy, *ctx.saved_tensors)


_apply = quick_apply(_Attention)
