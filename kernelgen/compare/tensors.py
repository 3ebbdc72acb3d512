"""Small tools for casts, random values, distances and memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A float tensor in `dtype`, with `requires_grad` kept. A mask's minimum stays finite."""
    if not tensor.is_floating_point():
        return tensor
    changed = tensor.detach().to(dtype).clamp(min=torch.finfo(dtype).min)
    return changed.requires_grad_(tensor.requires_grad)


def normal(shape: Sequence[int], seed: int, device: torch.device | str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, device=device, dtype=torch.float32)


def gradients(module: nn.Module) -> Tensors:
    """The gradient of each parameter that requires one, or zeros if it got none."""
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest difference between two elements, or infinity if any is NaN."""
    wide = (
        torch.float32 if torch.promote_types(a.dtype, b.dtype) == torch.float32 else torch.float64
    )
    gap = largest(a.to(wide) - b.to(wide))
    return math.inf if math.isnan(gap) else gap


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max().item()) if tensor.numel() else 0.0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Make `torch.empty` give NaN. Otherwise it often holds the right answer of an earlier call."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(before or "warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)
