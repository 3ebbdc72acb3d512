"""A few layers of the project's model at their true widths, with the kernels and in float32."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..benchmark.contenders import full_size, load_kernel, load_stock, random_weights
from ..benchmark.quantised import METHODS, is_installed, quantised
from ..compare.quantised import dequantised
from ..compat.quantisers import computing_in
from ..loading.package import Package
from ..model import ModelSource
from ..model.depth import find_stacks, keep_layers
from ..model.fields import parts
from ..model.quiet import on_meta, quietly
from ..model.vocabulary import shrink_vocabulary
from ..plan.formats import FORMATS, stored_in
from .stopwatch import Stopwatch

CACHEFULS = 4  # of weights, so that a step reads them from memory, as the whole model's does


class Pair(NamedTuple):
    kernel: Any
    exact: Any  # the stock model with the same weights, in float32
    first: nn.Module | None  # the kernel model's first layer


def formats_of(source: ModelSource, package: Package) -> list[str | None]:
    """Those that the package reads, with None for 16 bits. The checkpoint's own goes first."""
    read = [name for name in FORMATS if any(package.root.glob(f"build/*/quantized/{name}.py"))]
    stored = stored_in(source.config).formats
    return sorted([None, *filter(is_installed, read)], key=lambda name: name not in stored)


def load_pair(source: ModelSource, package: Package, clock: Stopwatch, format: str | None) -> Pair:
    bits = {None: 16, "fp8": 8}.get(format, 4)
    small, stack = _few_layers(source, CACHEFULS * clock.cache_bytes * 8 // bits)
    if format is None:
        weights = random_weights(small, clock.device)
        kernel = _cast(load_kernel(small, package, weights, clock.device), clock.dtype)
        exact = _cast(load_stock(small, weights, clock.device), torch.float32)
    else:
        with quantised(small, source.config, format, clock.device, clock.dtype) as load:
            exact = dequantised(partial(load, None), METHODS[format])
            kernel = computing_in(load(package, dtype=clock.dtype), clock.dtype)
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
