"""compressed-tensors' W4A16: signed 4-bit integers, with a scale for each group and no offset."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import Packing, Projection
from .compressed import blocks_of, keep_packed
from .format import Format, on_a_grid, scaled_on_a_grid

kernel: Any = None
if backend.AVAILABLE:
    from . import w4a16_kernel as kernel


def read_w4a16(layer: torch.nn.Module) -> None:
    keep_packed(layer, _read)


def _read(layer: Any) -> Optional[Projection]:
    scheme, tensors = layer.quantization_scheme, layer._parameters
    if {*tensors} - {"bias"} != {"weight_packed", "weight_scale", "weight_shape"}:
        return None  # it has offsets, or reordered groups
    weights, words = scheme.weights, tensors["weight_packed"]
    if (weights.type, weights.num_bits, scheme.input_activations) != ("int", 4, None):
        return None
    if weights.actorder == "group" or words.shape[1] * 8 != layer.in_features:
        return None
    format = format_of(*blocks_of(layer))
    return on_a_grid(format, tensors.get("bias"), words, tensors["weight_scale"])


def format_of(rows: int, group: int) -> Format:
    return Format(kernel, _unpacked, 2, group, rows)


def _unpacked(packing: Packing) -> Tensor:
    nibbles = packing.tensors[0]
    values = torch.stack([nibbles & 15, nibbles >> 4], -1).flatten(1).float() - 8
    return scaled_on_a_grid(values, packing)
