"""How a weight's values lie in its bytes, and what a `Projection` can do with those."""

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import Packing, Projection
from .._support.runtime import PLAIN, use_kernel
from ..mlp.reference import Steps

if backend.AVAILABLE:
    from . import kernel
    from .tile_kernel import Packed

SPAN = 32  # this many inputs in a row have to share a scale
ALL_ROWS = 2**30  # for `Format.rows`


class Format(NamedTuple):
    kernel: Any  # the file of device functions: see `tile_kernel.py`
    reference: Callable[[Packing], Tensor]  # the float32 weight, (outputs, inputs), in PyTorch
    per_byte: int  # values
    group: int  # the inputs that share a scale
    rows: int = 1  # the outputs that do
    table: tuple[float, ...] = ()  # the values, if the bytes hold their indices
    tensors: int = 2  # in a `Packing`

    def multiply(
        self, x: Tensor, layers: Sequence[Projection], steps: Steps, low: Optional[Tensor]
    ) -> Optional[Tensor]:
        return kernel.multiply(x, layers, steps, low)

    def unpack(self, packings: Sequence[Packing], like: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not use_kernel(like):
            return torch.cat([self.reference(packing).to(like.dtype) for packing in packings])
        return kernel.unpack(packings, like)

    def constants(self, k: int, span: int, device: int) -> dict[str, Any]:
        """The arguments that put this format in a kernel, for a weight with `k` inputs."""
        numbers = self.per_byte, self.group, self.rows, self.table, backend.nvidia_arch(device)
        packed = Packed(k, span, *numbers)
        return {"PACKED": packed, "VALUES": self.kernel.values, "SCALES": self.kernel.scales}


def packed(format: Format, bias: Optional[Tensor], *tensors: Tensor) -> Optional[Projection]:
    """The layer, if the kernels can read these tensors. The first holds the bytes."""
    packing = Packing(format, tensors)
    *_, n, k = packing.shape()
    if k % SPAN or format.group % SPAN or not 0 < n * k < 2**30:
        return None
    is_plain = _are_plain(tensors) and (bias is None or type(bias) in PLAIN)
    return Projection(None, bias, None, packing) if is_plain else None


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return all(type(tensor) in PLAIN and tensor.is_contiguous() for tensor in tensors)


def on_a_grid(format: Format, bias: Any, weight: Tensor, scales: Tensor) -> Optional[Projection]:
    """`packed`, with one scale for each block of `format.rows` by `format.group`."""
    if not _are_plain([weight]):
        return None
    weight, scales = weight.view(torch.uint8), scales.detach()
    rows, k = weight.shape[:-1].numel(), weight.shape[-1] * format.per_byte
    if scales.numel() != -(rows // -format.rows) * -(k // -format.group):
        return None
    if scales.dtype is torch.float8_e8m0fnu:
        return packed(format, bias, weight, scales.view(torch.uint8))
    return packed(format, bias, weight, scales) if scales.element_size() in (2, 4) else None


def scaled_on_a_grid(values: Tensor, packing: Packing) -> Tensor:
    """For a format's `reference`: its values, (outputs, inputs), times their scales."""
    (n, k), (format, (_, scales)) = values.shape, packing
    scales = (scales.float() - 127).exp2() if scales.dtype is torch.uint8 else scales.float()
    scales = scales.view(-1, -(k // -format.group)).repeat_interleave(min(format.rows, n), 0)
    return values.float() * scales.repeat_interleave(format.group, 1)[:n, :k]
