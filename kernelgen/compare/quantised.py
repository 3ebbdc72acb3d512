"""Quantised copies of a checkpoint, made by each format's own library, and their exact values."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import BitsAndBytesConfig, CompressedTensorsConfig, FineGrainedFP8Config

from ..compat.quantisers import computing_in, fp8_anywhere, without_fp8
from ..model.quiet import quietly

Load = Callable[..., Any]  # `from_pretrained` of one checkpoint, which takes its options


class Scheme(NamedTuple):
    name: str
    format: str
    library: str | None  # the distribution that it needs
    write: Callable[[Load, Path], None]  # quantises the model, and saves it in the folder


def with_bitsandbytes(load: Load, folder: Path, **settings: Any) -> None:
    settings = {f"bnb_4bit_{name}": value for name, value in settings.items()}
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    save(load(quantization_config=config), folder)


def save(model: Any, folder: Path) -> Path:
    """Under the model's own names. Transformers can't reverse the loading of every format."""
    model.save_pretrained(folder, save_original_format=False)
    return folder


def with_transformers(load: Load, folder: Path, **settings: Any) -> None:
    with fp8_anywhere():
        save(load(quantization_config=FineGrainedFP8Config(**settings)), folder)


@torch.no_grad()
def with_compressed_tensors(load: Load, folder: Path, inputs: Any = None, **weights: Any) -> None:
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    model = load()
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    rows, group = weights.get("block_structure") or (1, weights.get("group_size", 32))
    linears = {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear)}
    left_out = [
        path
        for path, layer in linears.items()
        if type(layer) is not nn.Linear
        or layer is model.get_output_embeddings()
        or layer.in_features % group
        or layer.out_features % rows
    ]
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=left_out)
    with quietly():
        ct.apply_quantization_config(model, config)
        for layer in (layer for path, layer in linears.items() if path not in left_out):
            grid = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            blocks = layer.weight.view(grid[0], -1, grid[1], layer.in_features // grid[1])
            scales, zeros = calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights
            )
            # Loading casts the scales. With 4 bits, every dtype then has the same weights.
            mantissas, exponents = scales.float().frexp()
            scales = (mantissas * 16).ceil().ldexp(exponents - 4)
            layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
            if not scheme.weights.symmetric:
                layer.weight_zero_point.copy_(zeros)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
    compressor.update_config(save(model, folder))


_NESTED: dict[str, Any] = {"quant_type": "nf4", "use_double_quant": True}
_INT4, _FP8 = {"type": "int", "num_bits": 4}, {"type": "float", "num_bits": 8}
SCHEMES = (
    Scheme("NF4, nested", "nf4", "bitsandbytes", partial(with_bitsandbytes, **_NESTED)),
    Scheme("FP4", "nf4", "bitsandbytes", with_bitsandbytes),
    Scheme(
        "W4A16",
        "w4a16",
        "compressed-tensors",
        partial(with_compressed_tensors, **_INT4, strategy="group", group_size=32),
    ),
    Scheme("FP8 by block", "fp8", None, partial(with_transformers, weight_block_size=(32, 32))),
    Scheme(
        "FP8 by channel",
        "fp8",
        "compressed-tensors",
        partial(with_compressed_tensors, **_FP8, strategy="channel"),
    ),
)


def dequantised(load: Load, method: str) -> Any:
    """A float32 model with the weights that a checkpoint of this `quant_method` stands for."""
    with quietly():
        if method == "bitsandbytes":
            return computing_in(load(dtype=torch.float32), torch.float32).dequantize()
        if method == "fp8":
            with fp8_anywhere():
                return without_fp8(load(dtype=torch.float32, experts_implementation="eager"))
        return load(
            dtype=torch.float32, quantization_config=CompressedTensorsConfig(dequantize=True)
        )
