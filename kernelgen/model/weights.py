"""Random weights under which a dropped, swapped or misread parameter shows in the output."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for path, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        if "bias" in name:
            parameter.normal_(std=0.3, generator=generator)
        elif _is_gain(module, parameter):
            parameter.copy_(_gains(parameter.shape, generator))
        else:
            parameter.normal_(std=_fan_in(module, parameter) ** -0.5, generator=generator)
    for path, buffer in model.named_buffers():
        # A codebook starts as zeros, which would give every clip the same codes.
        if "codebook" in path and buffer.is_floating_point() and buffer.ndim == 2:
            buffer.normal_(std=buffer.shape[1] ** -0.5, generator=generator)


def _is_gain(module: nn.Module, parameter: torch.Tensor) -> bool:
    by_channel = parameter.shape[::2] == (1, 1) and not isinstance(module, nn.Conv1d)
    return parameter.ndim <= 1 or by_channel or "norm" in type(module).__name__.lower()


def _gains(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Between 0.3 and 0.6 away from one, so that a weight left at one or zero is noticed."""
    uniform = torch.empty(shape).uniform_(-0.3, 0.3, generator=generator)
    return 1 + uniform + torch.full(shape, 0.3).copysign(uniform)


def _fan_in(module: nn.Module, weight: torch.Tensor) -> int:
    if isinstance(module, Conv1D):  # a linear layer that is stored transposed
        return weight.shape[0]
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return weight[0].numel()
    if isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d):
        return weight[:, 0].numel()
    return max(weight.shape[-1], 1)
