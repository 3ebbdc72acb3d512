"""The MLP's steps in plain PyTorch: what the kernels must equal, and what runs on a CPU."""

from typing import Callable, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

MOST_LAYERS, MOST_LORAS = 4, 3  # that one launch reads
ACTIVATIONS = {  # each looks its function up when it is called, as the stock modules do
    "silu": lambda x: F.silu(x),
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": lambda x: F.relu(x),
    "relu2": lambda x: F.relu(x).square(),
}


class Steps(NamedTuple):
    """What a matmul kernel also does: `residual + gain * activation(rms_norm(x) @ weight.T)`."""

    activation: Optional[str] = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    scale: Optional[Tensor] = None  # (inputs,): the norm's weight. Only one row can have a norm
    eps: float = 0.0
    offset: float = 0.0  # added to `scale`
    residual: Optional[Tensor] = None  # (..., outputs), for a single layer with no activation
    gain: float = 1.0


def activation_name(function: Callable[[Tensor], Tensor]) -> str:
    """The name in `ACTIVATIONS` of the function that gives the same values as `function`."""
    x = torch.linspace(-40, 40, 161, dtype=torch.float64, device="cpu")
    y = function(x.clone())
    for name, known in ACTIVATIONS.items():
        if torch.allclose(y, known(x), rtol=1e-6, atol=1e-6):
            return name
    raise ValueError(f"This package has no kernel for the activation {function}.")


def activate(
    x: Tensor, activation: str, up: Optional[Tensor] = None, gated: bool = False
) -> Tensor:
    if gated:
        x, up = x.chunk(2, dim=-1)
    y = ACTIVATIONS[activation](x)
    return y if up is None else y * up


def project(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    activation: Optional[str] = None,
    gated: bool = False,
) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if activation is None else activate(y, activation, gated=gated)
