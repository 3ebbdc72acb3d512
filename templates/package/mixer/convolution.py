"""A mixer's causal convolution, with its activation and the cache's window."""

import functools
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.runtime import contiguous, needs_grad, use_kernel
from ..mlp.reference import ACTIVATIONS
from . import reference
from .cache import States, remember, states_in
from .span import Parts, in_turns

if backend.AVAILABLE:
    from . import convolution_kernel as kernel
    from . import window_kernel

CONVOLUTION = "causal_conv1d_forward"  # Transformers' name for that step


def stock_function(mixer: Any, name: str) -> Any:
    """What the mixer's own forward calls under that name: a Hub kernel, a library's or PyTorch."""
    return mixer._kernel_funcs[name]


def has_hub_kernel(mixer: Any, name: str) -> bool:
    function = stock_function(mixer, name)
    return getattr(function.forward, "__func__", None) is not type(function).forward


def states_for(
    mixer: Any, x: Tensor, cache: Any, layer: int, sequences: Optional[Tensor], index: int = 0
) -> Optional[States]:
    """None if the stock code has to run. A compiler fuses that itself."""
    if torch.compiler.is_compiling() or not x.numel() or has_hub_kernel(mixer, CONVOLUTION):
        return None
    states = states_in(cache, layer, index)
    return None if states and states.window is not None and sequences is not None else states


def convolve(
    mixer: Any,
    conv: Any,
    x: Tensor,
    cache: Any,
    layer_idx: int,
    activation: Optional[str] = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    """Transformers' `causal_conv1d_forward`. `x` and the result are (batch, channels, tokens)."""
    sequences = kwargs.get("seq_idx")
    states = states_for(mixer, x, cache, layer_idx, sequences, state_idx)
    if states is None or (activation is not None and activation not in ACTIVATIONS):
        stock = stock_function(mixer, CONVOLUTION)
        return stock(conv, x, cache, layer_idx, activation, state_idx, **kwargs)
    x, parts = x.mT.contiguous(), _whole(x.shape[1], activation)
    if x.shape[1] == 1 and states.window is not None and fits_one(x, conv, states, parts):
        return window_kernel.forward(
            x, conv.weight, conv.bias, states.window, states.length, parts
        ).mT
    (y,) = convolve_parts(x, conv.weight, conv.bias, states.window, sequences, None, parts)
    if cache is not None:
        remember(cache, layer_idx, x, parts, conv.weight.shape[2], state_idx)
    return y.mT


@functools.cache
def _whole(channels: int, activation: Optional[str]) -> Parts:
    return Parts(in_turns([channels], channels), (), activation)


def convolve_parts(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    window: Optional[Tensor],
    sequences: Optional[Tensor],
    mask: Optional[Tensor],
    parts: Parts,
) -> tuple[Tensor, ...]:
    """`reference.convolve`."""
    learns = needs_grad(x, weight, bias, window, mask)
    by_token = [tensor for tensor in (sequences, mask) if tensor is not None]
    if not (
        _fits(x, weight, bias, window, parts)
        and all(t.shape == x.shape[:2] and not t.requires_grad for t in by_token)
        and not (learns and window is not None)
    ):
        return reference.convolve(x, weight, bias, window, sequences, mask, parts)
    tensors = map(contiguous, (x, weight, bias, window, sequences, mask))
    return _apply(*tensors, parts) if learns else _forward(*tensors, parts)


def fits_one(x: Tensor, conv: Any, states: States, parts: Parts, *others: Any) -> bool:
    """Whether a kernel for one token can read these, and write to the states where they lie."""
    tensors = x, conv.weight, conv.bias, states.window, *others
    return (
        _fits(x, conv.weight, conv.bias, states.window, parts, *others)
        and not needs_grad(*tensors)
        and all(tensor is None or tensor.is_contiguous() for tensor in tensors)
    )


def _fits(x: Tensor, weight: Tensor, bias: Any, window: Any, parts: Parts, *others: Any) -> bool:
    channels = parts.convolved[-1].channel + parts.convolved[-1].width
    return (
        use_kernel(x, weight, bias, window, *others)
        and weight.shape[:2] == (channels, 1)
        and (bias is None or bias.shape == (channels,))
        and (window is None or window.shape == (x.shape[0], channels, weight.shape[2]))
    )


def _forward(x: Any, *rest: Any) -> tuple[Tensor, ...]:
    *tensors, parts = rest
    return *kernel.forward(x, *tensors, parts=parts), *(span.of(x) for span in parts.others)


class _Convolution(torch.autograd.Function):
    """Takes the arguments of `reference.convolve`, with no window.

    The parts that it only hands on come back to it too, so the projection's gradient is written
    once, with no zeros to add up.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs[:-1])
        ctx.settings = inputs[-1:]
        return _forward(*inputs)

    @staticmethod
    @backward_or_reference(reference.convolve)
    def backward(ctx: Any, *grads: Tensor) -> tuple[Optional[Tensor], ...]:
        x, weight, bias, _, sequences, mask = ctx.saved_tensors
        tensors, needs = (x, weight, bias, sequences, mask), ctx.needs_input_grad[1:3]
        return *kernel.backward(grads, tensors, ctx.settings[0], needs), None, None, None, None


_apply = quick_apply(_Convolution)
