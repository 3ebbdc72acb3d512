"""`reference.branch` from the norm's and the MLP's kernels, as one autograd node."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply, save_in, saved_in
from .._support.projection import Lora, Projection, flatten
from .._support.replay import replayed
from .._support.runtime import needs_grad
from ..mlp.activation import activate
from ..mlp.projection import Steps
from . import projections, reference
from .reference import Inputs, Settings

if backend.AVAILABLE:
    from ..mlp import activation_kernel


def compute(settings: Settings, inputs: Inputs) -> Optional[Tensor]:
    """`reference.branch`, or None if the kernels can't take these tensors, or wouldn't gain."""
    if _is_a_lone_matmul(inputs) and needs_grad(inputs.x, *flatten(inputs.first)):
        return None  # PyTorch's own node takes less of the host's time
    if settings.autocast is not None:
        inputs = _cast(settings.autocast, inputs)
    if any(p.lora.dropout for p in (*inputs.first, inputs.down) if p and p.lora):
        if not _fit(settings, inputs):  # the calls must then find the random stream untouched
            return None
        inputs = inputs.with_each_layer(partial(_with_mask, inputs.x.shape[:-1]))
    tensors = inputs.flat()
    training = torch.is_grad_enabled() and needs_grad(*tensors)
    if not torch.compiler.is_compiling():
        key = settings, inputs.forms()
        return _apply(*tensors, key) if training else _infer_if_they_fit(key, *tensors)
    if not _fit(settings, inputs):
        return None
    if training:  # the compiler sees the matmuls and the sum, and makes one node of them itself
        return reference.in_steps(settings, inputs, lambda norm, *t: norm.apply(*t), activate)
    return _infer(settings, inputs)


def _is_a_lone_matmul(inputs: Inputs) -> bool:
    _, first, down, residual, scale, post_scale = inputs
    is_plain = len(first) == 1 and first[0].lora is first[0].packing is None
    return is_plain and down is residual is scale is post_scale is None


def _cast(dtype: torch.dtype, inputs: Inputs) -> Inputs:
    """As autocast would. A norm's input stays, and the kernels cast a LoRA as they read it."""

    def cast(tensor: Any) -> Any:
        can_be_cast = tensor is not None and tensor.dtype in backend.DTYPES
        return tensor.to(dtype) if can_be_cast and tensor.dtype is not dtype else tensor

    if inputs.scale is None and inputs.x.dtype is not dtype:
        inputs = inputs._replace(x=cast(inputs.x))
    if inputs.first[0].packing is None and inputs.first[0].weight.dtype is dtype:
        return inputs
    return inputs.with_each_layer(lambda p: Projection(cast(p.weight), cast(p.bias), *p[2:]))


def _with_mask(leading: torch.Size, layer: Projection) -> Projection:
    """The mask that PEFT would draw. On a GPU that depends on its input's dtype, not its values."""
    if layer.lora is None or not layer.lora.dropout:
        return layer
    a, b, _, gain, rate, dtype = layer.lora
    _, keep = torch.native_dropout(a.new_empty(*leading, layer.inputs(), dtype=dtype), rate, True)
    return layer._replace(lora=Lora(a, b, keep, gain / (1 - rate)))


def _fit(settings: Settings, inputs: Inputs) -> bool:
    """Whether the weights are contiguous and of the matmuls' dtype, and all shapes agree."""
    x, first, down, residual, scale, post_scale = inputs
    layers, dtype = first if down is None else (*first, down), settings.autocast or x.dtype
    if not (_are_dense([*flatten(layers), post_scale], dtype) and _are_dense([scale], x.dtype)):
        return False
    if not _loras_fit([layer for layer in layers if layer.lora]):
        return False
    *leading, width = x.shape
    if any(layer.inputs() != width for layer in first):
        return False
    if len({*map(_kind, first)}) > 1:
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


def _kind(layer: Projection) -> tuple:
    """What the layers of one launch have in common."""
    packing = layer.packing
    return layer.bias is None, packing and (packing.format, *(t.dtype for t in packing.tensors))


def _are_dense(tensors: list[Optional[Tensor]], dtype: torch.dtype) -> bool:
    return all(t.dtype == dtype and t.is_contiguous() for t in tensors if t is not None)


def _loras_fit(layers: list[Any]) -> bool:
    for layer in layers:
        a, b, dtype = layer.lora.a, layer.lora.b, layers[0].lora.a.dtype
        if a.shape[1:] != (layer.inputs(),) or b.shape != (layer.outputs(), a.shape[0]):
            return False
        if not (a.numel() and dtype in backend.DTYPES and _are_dense([a, b], dtype)):
            return False
    return True


def _for_matmul(settings: Settings, x: Tensor) -> Tensor:
    return x if settings.autocast in (None, x.dtype) else x.to(settings.autocast)


def _normalize(settings: Settings, x: Tensor, scale: Any) -> Tensor:
    return _for_matmul(settings, settings.norm.apply(x, scale))


@replayed
def _infer_if_they_fit(key: tuple, *tensors: Any) -> Optional[Tensor]:
    settings, inputs = key[0], Inputs.from_flat(tensors, key[1])
    return _infer(settings, inputs) if _fit(settings, inputs) else None


def _infer(settings: Settings, inputs: Inputs) -> Tensor:
    """With no gradient. One token takes a launch for each matmul, and one for a `post_norm`."""
    norm, activation, gated, post_norm, gain, autocast = settings
    x, layers, down, residual, scale, post_scale = inputs
    steps = Steps()
    is_one_row = x.numel() == x.shape[-1] and autocast in (None, x.dtype)
    if scale is not None and is_one_row and not norm.centered:
        steps = Steps(scale=scale, eps=norm.eps, offset=norm.offset)
    elif scale is not None:
        x = _normalize(settings, x, scale)
    if down is not None:
        x = projections.infer(x, layers, steps._replace(activation=activation, gated=gated))
        layers, steps = (down,), Steps()
    if post_scale is None:
        return projections.infer(x, layers, steps._replace(residual=residual, gain=gain))
    return post_norm.apply_and_add(projections.infer(x, layers, steps), post_scale, residual)


class Saved(NamedTuple):
    """What the forward pass keeps for the backward pass, beside its inputs."""

    normed: Optional[Tensor]  # (..., width): the norm's result
    wide: Optional[Tensor]  # the first layers' outputs, before the activation
    before_post_norm: Optional[Tensor]  # (..., outputs)
    low: Optional[Tensor]  # (rows, ranks): between A and B of the first layers' LoRAs
    low_of_down: Optional[Tensor]


def _inputs_and_saved(tensors: Sequence[Any], forms: tuple) -> tuple[Inputs, Saved]:
    count = len(Saved._fields)
    return Inputs.from_flat(tensors[:-count], forms), Saved(*tensors[-count:])


def _reference(*saved: Any) -> Tensor:
    *tensors, (settings, forms) = saved
    return reference.branch(settings, _inputs_and_saved(tensors, forms)[0])


class Branch(torch.autograd.Function):
    """Takes `Inputs.flat()`, and then a pair of the settings and `forms()`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Optional[Tensor]:
        *tensors, key = arguments
        y, *saved = _forward((key, ctx.needs_input_grad[:-1]), *tensors)
        if y is None:
            return None
        packed = sum(format.tensors for _, format in key[1] if format)
        save_in(ctx, tensors + saved, range(len(tensors) - packed, len(tensors)))
        x, residual, *_ = tensors
        ctx.settings, ctx.adds_input = (key,), residual is x and key[0].norm is not None
        # With a bias, F.linear gives a view, which autograd wouldn't let the caller change.
        return y if y._base is None else y.detach()

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        key = *ctx.settings, ctx.needs_input_grad[:-1], ctx.adds_input
        return _backward(key, dy, *saved_in(ctx))


_apply = quick_apply(Branch)


@replayed
def _forward(key: tuple, *tensors: Any) -> tuple[Optional[Tensor], ...]:
    """The result, and then the fields of `Saved`."""
    (settings, forms), needs_input_grad = key
    inputs, needs = Inputs.from_flat(tensors, forms), Inputs.from_flat(needs_input_grad, forms)
    if not _fit(settings, inputs):
        return (None,)
    _, activation, gated, post_norm, gain, _ = settings
    x, layers, down, residual, scale, post_scale = inputs
    normed = wide = before_post_norm = low = None
    if scale is not None:
        x = _normalize(settings, x, scale)
        normed = x if any(need.weight for need in needs.first) else None
    if down is not None:
        x, wide, low = projections.forward(x, layers, Steps(activation, gated))
        layers = (down,)
    if post_scale is None:
        y, _, last_low = projections.forward(x, layers, Steps(residual=residual, gain=gain))
    else:
        before_post_norm, _, last_low = projections.forward(x, layers, Steps(), prefer_triton=True)
        y = post_norm.apply_and_add(before_post_norm, post_scale, residual)
    lows = (last_low, None) if down is None else (low, last_low)
    return y, *Saved(normed, wide, before_post_norm, *lows)


@replayed
def _backward(key: tuple, dy: Tensor, *tensors: Any) -> tuple[Optional[Tensor], ...]:
    """If `adds_input`, the residual is `x`, and the norm's kernel sums their two gradients."""
    (settings, forms), needs_input_grad, adds_input = key
    inputs, saved = _inputs_and_saved(tensors, forms)
    needs = Inputs.from_flat(needs_input_grad, forms)
    x, first, down, residual, scale, post_scale = inputs
    dx = ddown = dscale = dpost_scale = None
    dy = dy.contiguous()
    grad = dy if residual is None or settings.gain == 1 else dy * settings.gain
    if post_scale is not None:
        grad, dpost_scale = settings.post_norm.gradients(grad, saved.before_post_norm, post_scale)
    grad = _for_matmul(settings, grad).view(-1, grad.shape[-1])
    if down is not None and needs.down is not None:
        dlow = projections.low_gradient(grad, [down], saved.low_of_down)
        # This holds the activation's gradient, which the kernel overwrites with its value.
        hidden = projections.input_gradient(grad, [down], dlow)
        value = hidden if projections.need_input([needs.down]) else None
        variant = settings.activation, settings.gated
        (dwide,) = activation_kernel.backward(hidden, saved.wide, None, *variant, value)
        lows = saved.low_of_down, dlow
        (ddown,) = projections.layer_gradients(grad, hidden, [down], [needs.down], *lows)
        grad = dwide.view(-1, dwide.shape[-1])
    dlow = projections.low_gradient(grad, first, saved.low)
    normed = x if scale is None else saved.normed
    if normed is None and projections.need_input(needs.first):  # cheaper than keeping it
        normed = _normalize(settings, x, scale)
    dfirst = projections.layer_gradients(grad, normed, first, needs.first, saved.low, dlow)
    if needs.x or needs.scale:
        grad = projections.input_gradient(grad, first, dlow)
        if scale is None:
            dx = grad.view(*x.shape)
        else:
            dx, dscale = settings.norm.gradients(grad, x, scale, dy if adds_input else None)
    dresidual = dy if needs.residual and not adds_input else None
    return *Inputs(dx, dfirst, ddown, dresidual, dscale, dpost_scale).flat(), None
