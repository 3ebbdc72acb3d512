"""A convolution whose bias and layout are left to the kernel that follows it.

On tensor cores, cuDNN computes with the channels last. Given PyTorch's usual layout it transposes
the result back, and PyTorch then adds the bias: two passes over memory that a kernel saves.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import backend
from .runtime import autocast_dtype, opaque, use_kernel
from .stock import Stock, is_stock

if backend.AVAILABLE:
    from . import channels_last_kernel

_FUNCTIONS = {
    nn.Conv2d: F.conv2d,
    nn.Conv3d: F.conv3d,
    nn.ConvTranspose2d: F.conv_transpose2d,
    nn.ConvTranspose3d: F.conv_transpose3d,
}


def convolve_channels_last(conv: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """`conv(x)` as two terms to add: [batch, *positions, channels] and [channels]."""
    kind, bias = type(conv), None
    is_plain = kind in _FUNCTIONS and conv.padding_mode == "zeros" and is_stock(conv, Stock(kind))
    if is_plain and x.ndim == conv.weight.ndim and x.numel() and use_kernel(x):
        settings = {"dilation": conv.dilation, "groups": conv.groups}
        if conv.transposed:
            settings["output_padding"] = conv.output_padding
        # Without tensor cores cuDNN transposes nothing, and its stock algorithm is kept.
        is_float32 = (autocast_dtype(x) or x.dtype) == torch.float32
        x = x if is_float32 and not (x.is_cuda and _allows_tf32()) else _rearranged(x)
        y = _FUNCTIONS[kind](x, conv.weight, None, conv.stride, conv.padding, **settings)
        y, bias = _rearranged(y), conv.bias
    else:
        y = conv(x)
    y = y.movedim(1, -1)
    return y, y.new_zeros(y.shape[-1]) if bias is None else bias.to(y.dtype)


@torch.compiler.assume_constant_result
def _allows_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"


def _rearranged(x: Tensor) -> Tensor:
    return _Rearrange.apply(x) if x.is_contiguous() and x.dtype in backend.DTYPES else x


def _room_for(x: Tensor) -> Tensor:
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return torch.empty_like(x, memory_format=layout)


@opaque(_room_for)
def _with_channels_last(x: Tensor) -> Tensor:
    output = _room_for(x)
    channels_last_kernel.transpose(x, output)
    return output


class _Rearrange(torch.autograd.Function):
    """The same values in another layout, in two thirds of the time that PyTorch's copy takes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _with_channels_last(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
