"""A mixture of experts in plain PyTorch: what the kernels must equal."""

from typing import Callable, Optional, Union

import torch
from torch import Tensor
from torch.nn import functional as F

from .gates import Gate, apply_gate


def mix(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Tensor,
    up_bias: Optional[Tensor],
    down: Tensor,
    down_bias: Optional[Tensor],
    gate: Union[Gate, Callable[[Tensor], Tensor]],
) -> Tensor:
    """Each token's experts' outputs, summed by their `shares`, which are the routing weights.

    Weights are (experts, outputs, inputs). A slot whose index names no expert adds nothing.
    """
    y = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    biases = [[None] * len(up) if bias is None else bias for bias in (up_bias, down_bias)]
    for expert, (first, second, first_bias, second_bias) in enumerate(zip(up, down, *biases)):
        token, choice = torch.where(index == expert)
        both = F.linear(x[token], first, first_bias)
        hidden = apply_gate(both, gate) if isinstance(gate, Gate) else gate(both)
        output = F.linear(hidden, second, second_bias) * shares[token, choice, None]
        y = y.index_add(0, token, output.to(y.dtype))
    return y.to(x.dtype)
