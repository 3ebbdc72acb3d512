"""bitsandbytes' `Linear4bit`: NF4 or FP4, with plain or nested scales."""

import functools
import sys
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.projection import READERS, Packing, Projection
from .._support.runtime import autocast_dtype
from .format import Format, packed

kernel: Any = None
if backend.AVAILABLE:
    from . import nf4_kernel as kernel

_NESTED_GROUP = 256


def read_nf4(layer: torch.nn.Module) -> None:
    READERS["bitsandbytes.nn.modules", "Linear4bit"] = _read


def _read(layer: Any, x: Tensor) -> Optional[Projection]:
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    state = getattr(weight, "quant_state", None)
    if state is None or vars(state).get("packing_format_for_cpu"):  # which reorders the bytes
        return None
    dtype = autocast_dtype(x) or x.dtype
    if dtype is torch.float32 and layer.compute_dtype not in (None, dtype):
        return None  # its own matmul is in 16 bits, and so faster
    n, k = layer.out_features, layer.in_features
    with torch._C.DisableTorchFunctionSubclass():
        if state.shape != (n, k) or weight.nbytes * 2 != n * k or k % 2:  # such as FSDP's shard
            return None
        tensors: tuple = weight.view(torch.uint8).view(n, k // 2), state.absmax, state.code
    if state.nested:
        if state.state2.blocksize != _NESTED_GROUP or state.absmax.numel() % 4:
            return None
        nested = state.state2.absmax, state.state2.code, state.offset
        tensors = tensors[0], state.absmax.view(torch.int32), state.code, *nested
    format = format_of(state.blocksize, _table(state.quant_type), state.nested)
    # A call leaves the bias in the layer's `compute_dtype`.
    return packed(format, None if bias is None else bias.to(dtype), *tensors)


@functools.cache
def _table(kind: str) -> tuple[float, ...]:
    """On a GPU, bitsandbytes too goes by the kind's name."""
    return tuple(sys.modules["bitsandbytes.functional"].get_4bit_type(kind, "cpu").tolist())


def format_of(group: int, table: tuple[float, ...], is_nested: bool) -> Format:
    return Format(kernel, _unpacked, 2, group, 1, table, 6 if is_nested else 3)


def _unpacked(packing: Packing) -> Tensor:
    nibbles, scales, table, *nested = packing.tensors
    if nested:
        outer, inner, offset = nested
        scales = inner[scales.view(torch.uint8).int()]
        scales = scales * outer.repeat_interleave(_NESTED_GROUP)[: len(scales)] + offset
    values = table[torch.stack([nibbles >> 4, nibbles & 15], -1).int()].flatten()
    values = values * scales.repeat_interleave(packing.format.group)[: len(values)]
    return values.view(packing.shape())
