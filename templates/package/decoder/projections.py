"""Linear layers that share an input, with their LoRAs, forward and backward.

`low` is what lies between a LoRA's A and B, or None if none of the layers has one.
"""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import Lora, Packing, Projection, stacked
from ..mlp.projection import Steps, fused_projection

if backend.AVAILABLE:
    from ..mlp import activation_kernel, projection_kernel, tuning
    from . import lora_kernel

Layers = Sequence[Projection]


def infer(x: Tensor, layers: Layers, steps: Steps) -> Tensor:
    if not _have_lora(layers):
        return fused_projection(x, layers, steps)
    return _with_lora(x, layers, steps, training=False)[0]


def forward(
    x: Tensor, layers: Layers, steps: Steps, prefer_triton: bool = False
) -> tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    """For training: the result, the outputs before any activation, and `low`."""
    if _have_lora(layers):
        return _with_lora(x, layers, steps, training=True)
    if steps.activation is None:
        return projection_kernel.forward(x, layers, steps, prefer_triton), None, None
    return *projection_kernel.forward_keeping(x, layers, steps.activation, steps.gated), None


def _with_lora(x: Tensor, layers: Layers, steps: Steps, training: bool) -> tuple:
    """The LoRA's term joins a Triton matmul. After cuBLAS it takes a launch of its own."""
    low = lora_kernel.shrink(x, layers, steps, training)
    keeps_wide = training and steps.activation is not None
    if results := projection_kernel.in_one_launch(x, layers, steps, low, keeps_wide):
        return *results, low
    wide = projection_kernel.side_by_side(x, [layer._replace(lora=None) for layer in layers])
    wide = lora_kernel.expand(wide, low, layers, False, steps)
    if steps.activation is None:
        return wide, None, low
    return activation_kernel.forward(wide, None, steps.activation, steps.gated), wide, low


def _have_lora(layers: Layers) -> bool:
    return any(layer.lora for layer in layers)


def low_gradient(dy: Tensor, layers: Layers, low: Optional[Tensor]) -> Optional[Tensor]:
    """`dy` is (rows, all the layers' outputs), here and below."""
    return None if low is None else lora_kernel.shrink_gradient(dy, low, layers)


def input_gradient(dy: Tensor, layers: Layers, dlow: Optional[Tensor]) -> Tensor:
    dx = _through_weights(dy, layers)
    return dx if dlow is None else lora_kernel.expand(dx, dlow, layers, True, Steps())


def _through_weights(dy: Tensor, layers: Layers) -> Tensor:
    first, *others = layers
    if not others:
        return dy.mm(first.dense(dy))
    if tuning.wants_one_matmul(dy.shape[0], dy.shape[1] * layers[0].inputs(), layers):
        return dy.mm(stacked(layers, dy))
    part, *parts = dy.split_with_sizes([layer.outputs() for layer in layers], 1)
    dx = part.mm(first.dense(dy))
    for part, layer in zip(parts, others):
        if dx.dtype == torch.float32:  # one running sum over every layer rounds worse than stock
            dx += part.mm(layer.dense(dy))
        else:
            dx.addmm_(part, layer.dense(dy))
    return dx


def need_input(needs: Layers) -> bool:
    """Whether `layer_gradients` reads `x`."""
    return any(need.weight or (need.lora and need.lora.a) for need in needs)


def layer_gradients(
    dy: Tensor, x: Any, layers: Layers, needs: Layers, low: Any, dlow: Any
) -> tuple[Projection, ...]:
    """One matmul serves all the layers, for each of the weights, the As and the Bs."""
    sizes = [layer.outputs() for layer in layers]
    nothing: Any = [None] * len(layers)
    weights = biases = of_a = of_b = nothing
    if any(need.weight for need in needs):
        whole = dy.T.mm(x if x.ndim == 2 else x.view(-1, x.shape[-1]))
        weights = whole.split_with_sizes(sizes) if len(sizes) > 1 else (whole,)
    if any(need.bias for need in needs):
        biases = dy.sum(0).split_with_sizes(sizes)
    if any(need.lora and need.lora.a for need in needs):
        of_a = lora_kernel.correlate(x, dlow, layers, True)
    if any(need.lora and need.lora.b for need in needs):
        of_b = lora_kernel.correlate(dy, low, layers, False)
    found = map(Lora, of_a, of_b)
    loras = [None if layer.lora is None else next(found) for layer in layers]
    packings = [p and Packing(p.format, (None,) * len(p.tensors)) for *_, p in layers]
    return tuple(map(Projection, weights, biases, loras, packings))
