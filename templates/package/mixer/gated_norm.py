"""The gated RMSNorm after a mixer's recurrence."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.runtime import fall_back, needs_grad, use_kernel
from . import reference
from .reference import Norm

if backend.AVAILABLE:
    from . import norm_kernel as kernel

MAX_WIDTH = 32768


class MixerNorm(NamedTuple):
    """The variant that a mixer's child computes. `eps`, `size` and `groups` name its attributes."""

    eps: str
    gate: str = "silu"
    gate_first: bool = False
    size: Optional[str] = None  # how many values are normalised together
    groups: Optional[str] = None  # or into how many such groups the weight is cut
    weight: str = "weight"
    bias: None = None

    def settings(self, norm: Any) -> tuple[Tensor, Norm]:
        weight = getattr(norm, self.weight)
        size = getattr(norm, self.size) if self.size else weight.numel()
        size //= getattr(norm, self.groups) if self.groups else 1
        return weight, Norm(size, getattr(norm, self.eps), self.gate, self.gate_first)


def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, norm: Norm) -> Tensor:
    """`reference.gated_norm`."""
    if not (use_kernel(y, gate, weight) and fits(y.shape[2], gate.shape[3], weight, norm)):
        return reference.gated_norm(y, gate, weight, norm)
    tensors = y.contiguous(), gate, weight.contiguous()
    return _apply(*tensors, norm) if needs_grad(*tensors) else kernel.forward(*tensors, norm)


def fits(width: int, run: int, weight: Tensor, norm: Norm) -> bool:
    """For so many values a token, whose gate lies in runs of `run`."""
    if norm.size > MAX_WIDTH:
        return fall_back(f"the gated norm's kernel takes widths up to {MAX_WIDTH}")
    return not (width % weight.numel() or weight.numel() % norm.size or run % norm.size)


class _GatedNorm(torch.autograd.Function):
    """Takes the arguments of `reference.gated_norm`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:3])
        ctx.settings = inputs[3:]
        return kernel.forward(*inputs)

    @staticmethod
    @backward_or_reference(reference.gated_norm)
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        inputs = *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[2]
        return *kernel.backward(grad.contiguous(), *inputs), None


_apply = quick_apply(_GatedNorm)
