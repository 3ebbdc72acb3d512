"""The private names of Transformers' quantisers, and of bitsandbytes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@contextmanager
def fp8_anywhere() -> Iterator[None]:
    """Block FP8 loads on any device. A layer that is called dequantises, with no Hub kernel."""
    from transformers.integrations import finegrained_fp8
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    def matmul(x: Tensor, weight: Tensor, scales: Tensor, block: Any, *_: Any, **__: Any) -> Tensor:
        dense = finegrained_fp8._dequantize_fp8_weight(weight, scales, block, torch.float32)
        return F.linear(x, dense.to(x.dtype))

    with (
        patch.object(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None),
        patch.object(finegrained_fp8, "_FINEGRAINED_FP8", SimpleNamespace(matmul=matmul)),
        patch.dict(os.environ, TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR="1"),
    ):
        yield


def computing_in(model: nn.Module, dtype: torch.dtype) -> Any:
    """`model`, whose 4-bit layers now dequantise to `dtype` and compute in it.

    On some CPUs they would otherwise repack their weights, and be a percent off.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
            layer.compute_dtype = layer.weight.quant_state.dtype = dtype
    if getattr(model, "is_loaded_in_4bit", False):  # its other weights load as they were saved
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.is_floating_point():
                weight.data = weight.data.to(dtype)
    return model


def without_fp8(model: nn.Module) -> Any:
    """`model`, with its block FP8 weights in float32. Their layers then use them as they are."""
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    for layer in model.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if weight.dtype is torch.float8_e4m3fn:
                scales = getattr(layer, f"{name}_scale_inv")
                weight.data = _dequantize_fp8_weight(
                    weight, scales, layer.block_size, torch.float32
                )
    return model
