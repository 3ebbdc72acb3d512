"""An MLP's activation, and its product with the up projection, in one launch."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.runtime import contiguous, needs_grad, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import activation_kernel as kernel


def activate(
    x: Tensor, activation: str, *, up: Optional[Tensor] = None, gated: bool = False
) -> Tensor:
    """`activation(x) * up`. With `gated`, `x` holds both: the gate's half, then the up half."""
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}.")
    if (gated and x.shape[-1] % 2) or (up is not None and up.shape != x.shape):
        raise ValueError("The gate and the up projection differ in shape.")
    if not use_kernel(x, up):
        return reference.activate(x, activation, up, gated)
    run = _Activation.apply if needs_grad(x, up) else _activation_forward
    return run(x.contiguous(), contiguous(up), activation, gated)


def cast_for(layer: Any, x: Tensor) -> Tensor:
    """`x` in the dtype of the layer's weight, unless that is quantised.

    In float16, T5 keeps its last projection in float32, where the outputs don't overflow.
    """
    weight = layer.weight
    is_float = isinstance(weight, Tensor) and weight.is_floating_point()
    return x.to(weight.dtype) if is_float and weight.element_size() > 1 else x


def _output(x: Tensor, up: Optional[Tensor], activation: str, gated: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + gated)))


def _gradients(dy: Tensor, *inputs: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in inputs[:2] if tensor is not None]


@opaque(_output)
def _activation_forward(x: Tensor, up: Optional[Tensor], activation: str, gated: bool) -> Tensor:
    return kernel.forward(x, up, activation, gated)


@opaque(_gradients)
def _activation_backward(
    dy: Tensor, x: Tensor, up: Optional[Tensor], activation: str, gated: bool
) -> list[Tensor]:
    return kernel.backward(dy.contiguous(), x, up, activation, gated)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Optional[Tensor], activation: str, gated: bool) -> Tensor:
        ctx.save_for_backward(x, up)
        ctx.settings = activation, gated
        return _activation_forward(x, up, activation, gated)

    @staticmethod
    @backward_or_reference(lambda x, up, name, gated: reference.activate(x, name, up, gated))
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        x, up = ctx.saved_tensors
        grads = _activation_backward(dy, x, up, *ctx.settings)
        return grads[0], None if up is None else grads[1], None, None
