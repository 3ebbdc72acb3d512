"""A mixture of experts in plain PyTorch: what the kernels must equal."""

from typing import Callable, Union

import torch
from torch import Tensor

from .._support.projection import Projection
from .gates import Gate, apply_gate


def mix(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    gate: Union[Gate, Callable[[Tensor], Tensor]],
) -> Tensor:
    """Each token's experts' outputs, summed by their `shares`, which are the routing weights.

    Weights are (experts, outputs, inputs). A slot whose index names no expert adds nothing.
    """
    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, (first, second) in enumerate(zip(_by_expert(up), _by_expert(down))):
        token, choice = torch.where(index == expert)
        both = first.linear(x[token])
        hidden = apply_gate(both, gate) if isinstance(gate, Gate) else gate(both)
        output = second.linear(hidden) * shares[token, choice, None]
        y = y.index_add(0, token, output.to(y.dtype))
    return y.to(x.dtype)


def _by_expert(layer: Projection) -> list[Projection]:
    biases = [None] * len(layer.weight) if layer.bias is None else layer.bias
    return [*map(Projection, layer.weight, biases)]
