"""A model whose random weights are quantised by their format's own library."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..compare.quantised import with_bitsandbytes, with_compressed_tensors
from ..compare.quantised import with_transformers as with_block_fp8
from ..compat.quantisers import computing_in, fp8_anywhere
from ..core.errors import Refused
from ..loading.package import Package
from ..loading.patching import load_with_kernels, load_without_kernels
from ..model import ModelSource
from ..model.quiet import on_meta, quietly
from .contenders import DTYPE, Contenders, full_size, random_weights
from .liger import apply_liger

METHODS = {"nf4": "bitsandbytes", "w4a16": "compressed-tensors", "fp8": "fp8"}
Load = Callable[..., Any]  # takes a package or None, and the options of `from_pretrained`


def is_installed(format: str) -> bool:
    return format == "fp8" or util.find_spec(METHODS[format].replace("-", "_")) is not None


def load_quantised(
    source: ModelSource, package: Package, device: torch.device, format: str, *, with_liger: bool
) -> Contenders:
    with quantised(full_size(source), source.config, format, device, DTYPE) as load:
        stock, kernel = (computing_in(load(each, dtype=DTYPE), DTYPE) for each in (None, package))
        liger = apply_liger(computing_in(load(None, dtype=DTYPE), DTYPE)) if with_liger else None
    return Contenders(stock, kernel, liger)


@contextmanager
def quantised(
    dense: ModelSource,
    stored: PreTrainedConfig,
    format: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Load]:
    """A checkpoint of `dense` in this format, with the size of group that `stored` has, if any."""
    if not is_installed(format):
        raise Refused(f"{format} needs its library: pip install {METHODS[format]}")
    kind, where = dense.model_class, dict[str, Any](device_map={"": device})

    def unquantised(**options: Any) -> Any:
        given = {"config": dense.config, "state_dict": random_weights(dense, device)}
        return load_without_kernels(kind, None, dtype=dtype, **given, **where, **options)

    def load(package: Package | None, **options: Any) -> Any:
        if package is None:
            return load_without_kernels(kind, folder, **where, **options)
        return load_with_kernels(kind, folder, package, **where, **options)

    group = next(_group_sizes(stored.to_dict()), 128)
    write = {
        "nf4": partial(with_bitsandbytes, quant_type="nf4", use_double_quant=True),
        "fp8": partial(with_block_fp8, modules_to_not_convert=_without_whole_blocks(dense)),
        "w4a16": partial(
            with_compressed_tensors, type="int", num_bits=4, strategy="group", group_size=group
        ),
    }[format]
    with tempfile.TemporaryDirectory() as folder, quietly(), fp8_anywhere():
        write(unquantised, Path(folder))
        yield load


def _without_whole_blocks(source: ModelSource) -> list[str]:
    skeleton = on_meta(source.model_class, source.config)
    return [
        path
        for path, module in skeleton.named_modules()
        if module is skeleton.get_output_embeddings()
        or any(size % 128 for w in module.parameters(False) if w.ndim > 1 for size in w.shape[-2:])
    ]


def _group_sizes(values: dict[str, Any]) -> Iterator[int]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _group_sizes(value)
        elif name == "group_size" and isinstance(value, int) and value > 0:
            yield value
