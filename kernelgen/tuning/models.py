"""A few layers of the project's model at their true widths, with the kernels and in float32."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..benchmark.contenders import full_size, load_kernel, load_stock, random_weights
from ..compare.quantised import dequantised, with_bitsandbytes, with_compressed_tensors
from ..compare.quantised import with_transformers as with_block_fp8
from ..compat.quantisers import computing_in, fp8_anywhere
from ..loading.package import Package
from ..loading.patching import load_with_kernels, load_without_kernels
from ..model import ModelSource
from ..model.depth import find_stacks, keep_layers
from ..model.fields import parts
from ..model.quiet import on_meta, quietly
from ..model.vocabulary import shrink_vocabulary
from ..plan.formats import FORMATS, stored_in
from .stopwatch import Stopwatch

CACHEFULS = 4  # of weights, so that a step reads them from memory, as the whole model's does
_LIBRARIES = {"nf4": "bitsandbytes", "w4a16": "compressed-tensors", "fp8": "fp8"}


class Pair(NamedTuple):
    kernel: Any
    exact: Any  # the stock model with the same weights, in float32
    first: nn.Module | None  # the kernel model's first layer


def formats_of(source: ModelSource, package: Package) -> list[str | None]:
    """Those that the package reads, with None for 16 bits. The checkpoint's own goes first."""
    read = [name for name in FORMATS if any(package.root.glob(f"build/*/quantized/{name}.py"))]
    usable = [n for n in read if n == "fp8" or util.find_spec(_LIBRARIES[n].replace("-", "_"))]
    stored = stored_in(source.config).formats
    return sorted([None, *usable], key=lambda name: name not in stored)


def load_pair(source: ModelSource, package: Package, clock: Stopwatch, format: str | None) -> Pair:
    bits = {None: 16, "fp8": 8}.get(format, 4)
    small, stack = _few_layers(source, CACHEFULS * clock.cache_bytes * 8 // bits)
    weights = random_weights(small, clock.device)
    if format is None:
        kernel = _cast(load_kernel(small, package, weights, clock.device), clock.dtype)
        exact = _cast(load_stock(small, weights, clock.device), torch.float32)
    else:
        with tempfile.TemporaryDirectory() as folder, quietly(), fp8_anywhere():
            where: Any = {"device_map": {"": clock.device}}
            stock = partial(load_without_kernels, small.model_class, **where)
            dense = partial(stock, None, config=small.config, state_dict=weights, dtype=clock.dtype)
            _quantise(dense, Path(folder), format, small, source)
            exact = dequantised(partial(stock, folder), _LIBRARIES[format])
            kernel = load_with_kernels(
                small.model_class, folder, package, dtype=clock.dtype, **where
            )
            computing_in(kernel, clock.dtype)
    return Pair(kernel, exact, kernel.get_submodule(stack)[0] if stack else None)


def _cast(model: Any, dtype: torch.dtype) -> Any:
    """As in loading, buffers such as the rotary frequencies keep their dtype."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def _few_layers(source: ModelSource, numbers: int) -> tuple[ModelSource, str | None]:
    """Each kind of layer, and enough to hold so many weights. Also the path of the main stack."""
    config = full_size(source).config
    values, skeleton = config.to_dict(), on_meta(source.model_class, config)
    text = config.get_text_config()
    main = next(((key,) for key in config.sub_configs if getattr(config, key, None) is text), ())
    shrink_vocabulary(values)
    stacks = find_stacks(skeleton, config, values, main)
    for stack in stacks:
        held = sum(w.numel() for p in stack.paths for w in skeleton.get_submodule(p).parameters())
        count = min(len(stack.layers), -(-numbers * len(stack.layers) // max(held, 1)))
        kept = {*stack.needed, *range(count * stack.runs)}
        keep_layers(dict(parts(values))[stack.where], stack.field, sorted(kept))
    del values["model_type"]
    with quietly():
        small = replace(source, config=type(config)(**values))
    return small, next((path for stack in stacks if stack.runs for path in stack.paths), None)


def _quantise(
    load: Any, folder: Path, format: str, small: ModelSource, source: ModelSource
) -> None:
    if format == "nf4":
        with_bitsandbytes(load, folder, quant_type="nf4", use_double_quant=True)
    elif format == "fp8":
        skeleton = on_meta(small.model_class, small.config)
        odd = [
            path
            for path, module in skeleton.named_modules()
            if module is skeleton.get_output_embeddings()
            or any(
                size % 128 for w in module.parameters(False) if w.ndim > 1 for size in w.shape[-2:]
            )
        ]
        with_block_fp8(load, folder, modules_to_not_convert=odd)
    else:
        group = next(_group_sizes(source.config.to_dict()), 128)
        with_compressed_tensors(
            load, folder, type="int", num_bits=4, strategy="group", group_size=group
        )


def _group_sizes(values: dict[str, Any]) -> Iterator[int]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _group_sizes(value)
        elif name == "group_size" and isinstance(value, int) and value > 0:
            yield value
