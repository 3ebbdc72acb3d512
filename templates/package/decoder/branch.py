"""`reference.branch` from the norm's and the MLP's kernels, as one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.projection import ABSENT, Projection
from .._support.replay import replayed
from .._support.runtime import needs_grad
from ..mlp.activation import activate
from ..mlp.projection import Steps, fused_projection
from . import reference
from .reference import Inputs, Settings

if backend.AVAILABLE:
    from ..mlp import activation_kernel, projection_kernel, tuning


def compute(settings: Settings, inputs: Inputs) -> Optional[Tensor]:
    """`reference.branch`, or None if the kernels can't take these tensors, or wouldn't gain."""
    tensors = inputs.flat()
    training = torch.is_grad_enabled() and needs_grad(*tensors)
    if training and _is_a_lone_matmul(inputs):
        return None  # PyTorch's own node takes less of the host's time
    if not torch.compiler.is_compiling():
        return _apply(*tensors, settings) if training else _infer_if_they_fit(settings, *tensors)
    if not _fit(settings, inputs):
        return None
    if training:  # the compiler sees the matmuls and the sum, and makes one node of them itself
        return reference.in_steps(settings, inputs, lambda norm, *t: norm.apply(*t), activate)
    return _infer(settings, inputs)


def _is_a_lone_matmul(inputs: Inputs) -> bool:
    _, first, down, residual, scale, post_scale = inputs
    return len(first) == 1 and down is residual is scale is post_scale is None


def _fit(settings: Settings, inputs: Inputs) -> bool:
    """Whether the weights are contiguous and of the input's dtype, and all shapes agree."""
    x, first, down, residual, scale, post_scale = inputs
    for weight in inputs._replace(x=None, residual=None).flat():
        if weight is not None and not (weight.dtype == x.dtype and weight.is_contiguous()):
            return False
    *leading, width = x.shape
    if any(layer.inputs() != width for layer in first):
        return False
    if len({layer.bias is None for layer in first}) > 1:
        return False
    outputs = sum(layer.outputs() for layer in first)
    if down is not None:
        are_alike = first[0].outputs() == first[-1].outputs()
        if not are_alike or outputs != down.inputs() * (1 + settings.gated):
            return False
        outputs = down.outputs()
    return (
        x.numel() > 0
        and (scale is None or settings.norm.fits(scale, width))
        and (post_scale is None or settings.post_norm.fits(post_scale, outputs))
        and (residual is None or residual.shape == (*leading, outputs))
    )


@replayed
def _infer_if_they_fit(settings: Settings, *tensors: Any) -> Optional[Tensor]:
    inputs = Inputs.from_flat(tensors)
    return _infer(settings, inputs) if _fit(settings, inputs) else None


def _infer(settings: Settings, inputs: Inputs) -> Tensor:
    """With no gradient. One token takes a launch for each matmul, and one for a `post_norm`."""
    norm, activation, gated, post_norm, gain = settings
    x, layers, down, residual, scale, post_scale = inputs
    steps = Steps()
    if scale is not None and x.numel() == x.shape[-1] and not norm.centered:
        steps = Steps(scale=scale, eps=norm.eps, offset=norm.offset)
    elif scale is not None:
        x = norm.apply(x, scale)
    if down is not None:
        x = fused_projection(x, layers, steps._replace(activation=activation, gated=gated))
        layers, steps = (down,), Steps()
    if post_scale is None:
        return fused_projection(x, layers, steps._replace(residual=residual, gain=gain))
    return post_norm.apply_and_add(fused_projection(x, layers, steps), post_scale, residual)


class Saved(NamedTuple):
    """What the forward pass keeps for the backward pass, beside its inputs."""

    normed: Optional[Tensor]  # (..., width): the norm's result
    wide: Optional[Tensor]  # the first layers' outputs, before the activation
    before_post_norm: Optional[Tensor]  # (..., outputs)


def _inputs_and_saved(tensors: Sequence[Any]) -> tuple[Inputs, Saved]:
    count = len(Saved._fields)
    return Inputs.from_flat(tensors[:-count]), Saved(*tensors[-count:])


def _reference(*saved: Any) -> Tensor:
    *tensors, settings = saved
    return reference.branch(settings, _inputs_and_saved(tensors)[0])


class Branch(torch.autograd.Function):
    """Takes `Inputs.flat()`, and then the settings. Gives what `compute` does."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Optional[Tensor]:
        *tensors, settings = arguments
        y, *saved = _forward((settings, ctx.needs_input_grad[:-1]), *tensors)
        if y is None:
            return None
        ctx.save_for_backward(*tensors, *saved)
        x, residual, *_ = tensors
        ctx.settings, ctx.adds_input = (settings,), residual is x and settings.norm is not None
        # With a bias, F.linear gives a view, which autograd wouldn't let the caller change.
        return y if y._base is None else y.detach()

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        key = *ctx.settings, ctx.needs_input_grad[:-1], ctx.adds_input
        return _backward(key, dy, *ctx.saved_tensors)


_apply = quick_apply(Branch)


@replayed
def _forward(key: tuple, *tensors: Any) -> tuple[Optional[Tensor], ...]:
    """The result, and then the fields of `Saved`."""
    settings, needs_input_grad = key
    inputs, needs = Inputs.from_flat(tensors), Inputs.from_flat(needs_input_grad)
    if not _fit(settings, inputs):
        return (None,)
    norm, activation, gated, post_norm, gain = settings
    x, layers, down, residual, scale, post_scale = inputs
    normed = wide = before_post_norm = None
    if scale is not None:
        x = norm.apply(x, scale)
        normed = x if any(need.weight for need in needs.first) else None
    if down is not None:
        x, wide = projection_kernel.forward_keeping(x, layers, activation, gated)
        layers = (down,)
    if post_scale is None:
        y = projection_kernel.forward(x, layers, Steps(residual=residual, gain=gain))
    else:
        before_post_norm = projection_kernel.forward(x, layers, Steps(), prefer_triton=True)
        y = post_norm.apply_and_add(before_post_norm, post_scale, residual)
    return y, *Saved(normed, wide, before_post_norm)


@replayed
def _backward(key: tuple, dy: Tensor, *tensors: Any) -> tuple[Optional[Tensor], ...]:
    """If `adds_input`, the residual is `x`, and the norm's kernel sums their two gradients."""
    settings, needs_input_grad, adds_input = key
    (inputs, saved), needs = _inputs_and_saved(tensors), Inputs.from_flat(needs_input_grad)
    x, first, down, residual, scale, post_scale = inputs
    dx = ddown = dscale = dpost_scale = None
    dy = dy.contiguous()
    grad = dy if residual is None or settings.gain == 1 else dy * settings.gain
    if post_scale is not None:
        grad, dpost_scale = settings.post_norm.gradients(grad, saved.before_post_norm, post_scale)
    grad = grad.view(-1, grad.shape[-1])
    if down is not None and needs.down is not None:
        # This holds the activation's gradient, which the kernel overwrites with its value.
        hidden = grad.mm(down.weight)
        variant = settings.activation, settings.gated, hidden if needs.down.weight else None
        (dwide,) = activation_kernel.backward(hidden, saved.wide, None, *variant)
        (ddown,) = _layer_gradients(grad, hidden, [down], [needs.down])
        grad = dwide.view(-1, dwide.shape[-1])
    dfirst = _layer_gradients(grad, x if scale is None else saved.normed, first, needs.first)
    if needs.x or needs.scale:
        grad = _input_gradient(grad, first)
        if scale is None:
            dx = grad.view(*x.shape)
        else:
            dx, dscale = settings.norm.gradients(grad, x, scale, dy if adds_input else None)
    dresidual = dy if needs.residual and not adds_input else None
    return *Inputs(dx, dfirst, ddown, dresidual, dscale, dpost_scale).flat(), None


def _layer_gradients(
    dy: Tensor, x: Any, layers: Sequence[Projection], needs: Sequence[Projection]
) -> tuple[Projection, ...]:
    """From `dy`, (rows, all the layers' outputs). One matmul serves them all."""
    sizes = [layer.outputs() for layer in layers]
    weights, biases = zip(*[ABSENT] * len(layers))
    if any(need.weight for need in needs):
        whole = dy.T.mm(x if x.ndim == 2 else x.view(-1, x.shape[-1]))
        weights = whole.split_with_sizes(sizes) if len(sizes) > 1 else (whole,)
    if any(need.bias for need in needs):
        biases = dy.sum(0).split_with_sizes(sizes)
    return tuple(map(Projection, weights, biases))


def _input_gradient(dy: Tensor, layers: Sequence[Projection]) -> Tensor:
    """From (rows, all the layers' outputs) to (rows, inputs)."""
    first, *others = weights = [layer.weight for layer in layers]
    if not others:
        return dy.mm(first)
    if tuning.wants_one_matmul(dy.shape[0], dy.shape[1] * layers[0].inputs(), len(layers)):
        return dy.mm(torch.cat(weights))
    part, *parts = dy.split_with_sizes([layer.outputs() for layer in layers], 1)
    dx = part.mm(first)
    for part, weight in zip(parts, others):
        if dx.dtype == torch.float32:  # one running sum over every layer rounds worse than stock
            dx += part.mm(weight)
        else:
            dx.addmm_(part, weight)
    return dx
