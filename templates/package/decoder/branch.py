"""`reference.branch` from the norm's and the MLP's kernels, as one autograd node."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.replay import called_at_each_replay, called_in_training, replayed
from .._support.runtime import opaque
from ..layer_norm import layer_norm
from ..mlp import activate
from ..rms_norm import MAX_WIDTH, rms_norm
from . import reference
from .reference import Settings, Variant

if backend.AVAILABLE:
    from ..layer_norm import kernel as layer_norm_kernel
    from ..mlp import activation_kernel, projection_kernel, tuning
    from ..rms_norm import kernel as norm_kernel


def compute(settings: Settings, tensors: tuple, training: bool) -> Optional[Tensor]:
    """`reference.branch`, or None if the kernels can't take these tensors."""
    if not torch.compiler.is_compiling():
        return _apply(*tensors, settings) if training else _infer_if_they_fit(settings, *tensors)
    if not _fit(settings, *tensors):
        return None
    return (_train_compiled if training else _infer_compiled)(settings, *tensors)


@replayed
def _infer_if_they_fit(settings: Settings, *tensors: Any) -> Optional[Tensor]:
    return infer(settings, *tensors) if _fit(settings, *tensors) else None


def _fit(settings: Settings, x: Tensor, residual: Optional[Tensor], *weights: Any) -> bool:
    """Whether the tensors are contiguous and of one dtype, and their shapes agree."""
    dtype, (*leading, width) = x.dtype, x.shape
    for weight in weights:
        if weight is not None and not (weight.dtype == dtype and weight.is_contiguous()):
            return False
    scale, post_scale, down, _, *layers = weights
    sizes = [weight.shape[0] for weight in layers[::2] if weight.shape[1] == width]
    if 2 * len(sizes) != len(layers) or len({bias is None for bias in layers[1::2]}) > 1:
        return False
    outputs = sum(sizes)
    if down is not None:
        outputs, inner = down.shape
        if sizes[0] != sizes[-1] or sum(sizes) != inner * (1 + settings.gated):
            return False
    return (
        x.numel() > 0
        and (scale is None or (scale.shape == (width,) and width <= MAX_WIDTH))
        and (post_scale is None or (post_scale.shape == (outputs,) and outputs <= MAX_WIDTH))
        and (residual is None or residual.shape == (*leading, outputs))
    )


def infer(settings: Settings, x: Tensor, residual: Optional[Tensor], *weights: Any) -> Tensor:
    """With no gradient. One token takes a launch for each matmul, and one for a `post_norm`."""
    scale, post_scale, down, down_bias, *layers = weights
    norm, activation, gated, post_norm, gain, centered = settings
    if scale is not None and (centered or x.numel() != x.shape[-1]):
        x, scale = _normed(x, scale, norm, centered), None
    project = projection_kernel.forward_layers
    if down is not None:
        x = project(x, layers, activation, gated, None, 1.0, scale, norm[0], norm[1])
        layers, scale, norm = [down, down_bias], None, reference.NO_NORM
    if post_scale is None:
        return project(x, layers, None, False, residual, gain, scale, norm[0], norm[1])
    y = project(x, layers, None, False, None, 1.0, scale, norm[0], norm[1])
    return norm_kernel.forward(y, post_scale, *post_norm, residual)


def _infer_compiled(
    settings: Settings, x: Tensor, residual: Optional[Tensor], *weights: Any
) -> Tensor:
    norm, activation, gated, post_norm, gain, centered = settings
    numbers = [float(number) for number in (*norm, *post_norm, gain)]
    return _branch(x, residual, list(weights), numbers, activation, gated, centered)


def _train_compiled(
    settings: Settings, x: Tensor, residual: Optional[Tensor], *weights: Any
) -> Tensor:
    """The compiler sees the matmuls and the sum, and needs no help to make one node of them."""
    return reference.branch(settings, x, residual, *weights, norm=fused_norm, activate=activate)


@called_in_training
def fused_norm(x: Tensor, weight: Tensor, variant: Variant, centered: bool = False) -> Tensor:
    eps, offset, cast_first = variant
    if centered:
        return layer_norm(x, weight, None, eps, offset=offset, cast_first=cast_first)
    return rms_norm(x, weight, eps, offset=offset, cast_first=cast_first)


def _normed(x: Tensor, scale: Tensor, variant: Variant, centered: bool) -> Tensor:
    if centered:
        return layer_norm_kernel.forward(x, scale, None, variant[0], True, *variant[1:])
    return norm_kernel.forward(x, scale, *variant)


def _norm_gradients(
    dy: Tensor, x: Tensor, scale: Tensor, settings: Settings, added: Optional[Tensor]
) -> list[Tensor]:
    eps, offset, _ = settings.norm
    if not settings.centered:
        return norm_kernel.backward(dy, x, scale, eps, offset, added)
    dx, dscale = layer_norm_kernel.backward(dy, x, scale, None, eps, True, offset)
    return [dx if added is None else dx.add_(added), dscale]


def _output(x: Tensor, residual: Optional[Tensor], weights: list[Any], *settings: Any) -> Tensor:
    last = weights[4::2] if weights[2] is None else weights[2:3]
    return x.new_empty((*x.shape[:-1], sum(weight.shape[0] for weight in last)))


@opaque(_output)
def _branch(
    x: Tensor,
    residual: Optional[Tensor],
    weights: list[Optional[Tensor]],
    numbers: list[float],
    activation: Optional[str],
    gated: bool,
    centered: bool,
) -> Tensor:
    norm, post_norm = ((numbers[i], numbers[i + 1], bool(numbers[i + 2])) for i in (0, 3))
    settings = Settings(norm, activation, gated, post_norm, numbers[6], centered)
    return infer(settings, x, residual, *weights)


def _reference(*saved: Any) -> Tensor:
    *tensors, settings = saved
    return reference.branch(settings, *tensors[:-3])


class Branch(torch.autograd.Function):
    """Takes the tensors of `reference.branch`, and then its settings. Gives what `compute` does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Optional[Tensor]:
        *tensors, settings = inputs
        y, normed, wide, before_norm = _forward(settings, *tensors)
        if y is None:
            return None
        # Only the weights' gradients read the norm's result.
        normed = normed if any(ctx.needs_input_grad[6::2]) else None
        ctx.save_for_backward(*tensors, normed, wide, before_norm)
        x, residual, scale = tensors[:3]
        ctx.settings, ctx.adds_input = (settings,), residual is x and scale is not None
        # With a bias, F.linear gives a view, which autograd wouldn't let the caller change.
        return y if y._base is None else y.detach()

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        wanted = *ctx.settings, ctx.needs_input_grad, ctx.adds_input
        return _backward(wanted, dy, *ctx.saved_tensors)


_apply = called_at_each_replay(quick_apply(Branch))


@replayed
def _forward(settings: Settings, x: Tensor, residual: Optional[Tensor], *weights: Any) -> tuple:
    """The result, and then what `_backward` takes after the inputs."""
    if not _fit(settings, x, residual, *weights):
        return None, None, None, None
    scale, post_scale, down, down_bias, *layers = weights
    norm, activation, gated, post_norm, gain, centered = settings
    normed = wide = before_norm = None
    if scale is not None:
        x = normed = _normed(x, scale, norm, centered)
    if activation is not None:
        x, wide = projection_kernel.forward_keeping(x, layers, activation, gated)
        layers = [down, down_bias]
    if post_scale is not None:
        before_norm = projection_kernel.forward_layers(x, layers, None, False, on_tape=True)
        y = norm_kernel.forward(before_norm, post_scale, *post_norm, residual)
    else:
        y = projection_kernel.forward_layers(x, layers, None, False, residual, gain)
    return y, normed, wide, before_norm


@replayed
def _backward(wanted: tuple, dy: Tensor, *saved: Any) -> tuple[Optional[Tensor], ...]:
    settings, needs, adds_input = wanted
    x, residual, scale, post_scale, down, _, *first, normed, wide, before_norm = saved
    grads: list[Any] = [None] * len(needs)
    dy = dy.contiguous()
    if needs[1] and not adds_input:
        grads[1] = dy
    grad = dy if residual is None or settings.gain == 1 else dy * settings.gain
    if post_scale is not None:
        eps, offset, _ = settings.post_norm
        grad, grads[3] = norm_kernel.backward(grad, before_norm, post_scale, eps, offset)
    grad = grad.view(-1, grad.shape[-1])
    if down is not None:
        hidden = grad.mm(down)  # holds its gradient, until the kernel writes it again
        variant = settings.activation, settings.gated, hidden if needs[4] else None
        (dwide,) = activation_kernel.backward(hidden, wide, None, *variant)
        grads[4:6] = _layer_gradients(grad, hidden, [down], needs[4:6])
        grad = dwide.view(-1, dwide.shape[-1])
    grads[6:-1] = _layer_gradients(grad, x if scale is None else normed, first[::2], needs[6:-1])
    if needs[0] or needs[2]:
        grad = _input_gradient(grad, first[::2])
        if scale is None:
            grads[0] = grad.view(*x.shape)
        else:
            added = dy if adds_input else None
            grads[0], grads[2] = _norm_gradients(grad, x, scale, settings, added)
    return tuple(grads)


def _layer_gradients(dy: Tensor, x: Any, weights: list[Tensor], needs: Any) -> list[Any]:
    """For the weight and the bias of each layer in turn. One matmul serves all the layers."""
    grads: list[Any] = [None] * len(needs)
    sizes = [weight.shape[0] for weight in weights]
    if any(needs[::2]):
        dweight = dy.T.mm(x if x.ndim == 2 else x.view(-1, x.shape[-1]))
        grads[::2] = dweight.split_with_sizes(sizes) if len(sizes) > 1 else [dweight]
    if any(needs[1::2]):
        grads[1::2] = dy.sum(0).split_with_sizes(sizes)
    return grads


def _input_gradient(dy: Tensor, weights: list[Tensor]) -> Tensor:
    if len(weights) == 1:
        return dy.mm(weights[0])
    if tuning.wants_one_matmul(dy.shape[0], dy.shape[1] * weights[0].shape[1], len(weights)):
        return dy.mm(torch.cat(weights))
    parts = dy.split_with_sizes([weight.shape[0] for weight in weights], 1)
    dx = parts[0].mm(weights[0])
    for part, weight in zip(parts[1:], weights[1:]):
        if dx.dtype == torch.float32:  # one running sum over every layer rounds worse than stock
            dx += part.mm(weight)
        else:
            dx.addmm_(part, weight)
    return dx
