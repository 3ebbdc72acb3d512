"""Attention in place of Transformers' `sdpa`."""

from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.replay import replayed
from .._support.runtime import PLAIN, autocasts, needs_grad, opaque, use_kernel
from .._support.stock import Stock, is_stock
from . import reference

if backend.AVAILABLE:
    from . import attention_kernel as kernel
    from . import mask_kernel, sequence_kernel, tuning

SDPA = Stock("transformers.integrations.sdpa_attention.sdpa_attention_forward")
# The arguments that are heeded here, or that `sdpa` ignores. The mask holds the window.
_HARMLESS = {"scaling", "is_causal", "sliding_window", "position_ids", "use_cache", "return_dict"}
_HARMLESS |= {"num_items_in_batch", "shift_labels", "output_hidden_states", "output_router_logits"}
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
    """What the model's attention `function` gives for these arguments.

    q, k and v are (batch, heads, tokens, size), and the mask is (batch or 1, 1, queries, keys).
    The first result is (batch, queries, heads, size).
    """
    is_ours = not args and are_harmless(kwargs) and is_stock(function, SDPA) and takes(q)
    mask = attention_mask
    if is_ours and _has_default_backends() and fits(q, k, v, mask, torch.bool):
        training, is_one = needs_grad(q, k, v), q.shape[2] == 1
        if is_one and not training:
            return attend_one(q, k, v, mask, None, scaling_of(q, kwargs)), None
        if not (is_one or torch.compiler.is_compiling()) and tuning.beats_sdpa(
            *q.shape, *k.shape[1:3], q.element_size(), mask is not None, training, q.get_device()
        ):
            causal = kwargs.get("is_causal")
            causal = getattr(module, "is_causal", True) if causal is None else causal
            return attend_many(q, k, v, mask, scaling_of(q, kwargs), bool(causal)), None
    return function(module, q, k, v, mask, *args, **kwargs)


def attend_many(
    q: Tensor, k: Tensor, v: Tensor, mask: Optional[Tensor], scaling: float, causal: bool
) -> Tensor:
    """`reference.attend` with a boolean mask. `causal` counts only if there is none."""
    settings = scaling, causal and mask is None
    if needs_grad(q, k, v):
        return _apply(q, k, v, mask, settings)
    return _forward((*settings, False), q, k, v, mask)[0]


def scaling_of(q: Tensor, kwargs: dict[str, Any]) -> float:
    scaling = kwargs.get("scaling")
    return q.shape[3] ** -0.5 if scaling is None else float(scaling)


def are_harmless(kwargs: dict[str, Any]) -> bool:
    for name, value in kwargs.items():
        if name in _HARMLESS or value is None:
            continue
        if type(value) not in (bool, int, float) or value:
            return False
    return True


@torch.compiler.assume_constant_result
def _has_default_backends() -> bool:
    """Whether nobody has chosen among the back ends of PyTorch's function, with `sdpa_kernel`."""
    return torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


def takes(q: Tensor) -> bool:
    return not autocasts(q) and use_kernel(q) and backend.has_tensor_cores(q.get_device())


def fits(q: Tensor, k: Tensor, v: Tensor, mask: Any, mask_dtype: torch.dtype) -> bool:
    batch, heads, tokens, size = q.shape
    _, key_heads, length, _ = shape = k.shape
    return (
        type(k) in PLAIN
        and type(v) in PLAIN
        and shape == v.shape == (batch, key_heads, length, size)
        and batch * tokens * length > 0
        and size <= _WIDEST_HEAD
        and heads % key_heads == 0
        and heads // key_heads <= _LARGEST_GROUP
        and q.dtype == k.dtype == v.dtype
        and (mask is None or _is_for_all_heads(mask, mask_dtype, batch, tokens, length))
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
def attend_one(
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
