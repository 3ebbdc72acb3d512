"""FP8 weights, with a scale for each block, channel or tensor. Inputs aren't rounded to FP8."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import READERS, Packing, Projection
from .compressed import blocks_of, keep_packed
from .format import ALL_ROWS, Format, on_a_grid, scaled_on_a_grid

kernel: Any = None
if backend.AVAILABLE:
    from . import fp8_kernel as kernel


def read_fp8(layer: torch.nn.Module) -> None:
    home = "transformers.integrations"
    READERS[f"{home}.finegrained_fp8", "FP8Linear"] = _read_blocks
    READERS[f"{home}.compressed_tensors", "CompressedTensorsFP8Linear"] = _read_channels
    keep_packed(layer, _read_compressed)


def fp8_layer(
    weight: Tensor, scales: Tensor, blocks: Optional[Sequence[int]], bias: Optional[Tensor] = None
) -> Optional[Projection]:
    """A scale serves `blocks` of outputs by inputs, or if that is None the whole weight."""
    if weight.dtype is not torch.float8_e4m3fn:
        return None
    format = format_of(*(blocks or (ALL_ROWS, weight.shape[-1])))
    return on_a_grid(format, bias, weight, scales)


def format_of(rows: int, group: int) -> Format:
    return Format(kernel, _unpacked, 1, group, rows)


def _read_blocks(layer: Any, x: Tensor) -> Optional[Projection]:
    return fp8_layer(layer.weight, layer.weight_scale_inv, layer.block_size, layer.bias)


def _read_channels(layer: Any, x: Tensor) -> Optional[Projection]:
    return fp8_layer(layer.weight, layer.weight_scale, (1, layer.in_features), layer.bias)


def _read_compressed(layer: Any) -> Optional[Projection]:
    tensors = layer._parameters
    if {*tensors} - {"bias", "input_scale"} != {"weight", "weight_scale"}:
        return None
    weight, scales = tensors["weight"], tensors["weight_scale"]
    return fp8_layer(weight, scales, blocks_of(layer), tensors.get("bias"))


def _unpacked(packing: Packing) -> Tensor:
    return scaled_on_a_grid(packing.tensors[0].view(torch.float8_e4m3fn), packing)
