"""Comparing how a model with kernels loads and saves its weights with how the stock model does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from .tensors import Tensors, same_bits


def unloaded(info: Mapping[str, Any], stock_info: Mapping[str, Any]) -> dict[str, list[str]]:
    """The missing, unexpected and mismatched keys of `info` that the stock model doesn't have too.

    Both are what `from_pretrained` returns with `output_loading_info=True`.
    """
    found = {
        kind: sorted(
            entry if isinstance(entry, str) else entry[0]
            for entry in set(info[f"{kind}_keys"]) - set(stock_info[f"{kind}_keys"])
        )
        for kind in ("missing", "unexpected", "mismatched")
    }
    return {kind: keys for kind, keys in found.items() if keys}


def read_checkpoint(folder: Path) -> Tensors:
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def differences(saved: Tensors, expected: Tensors) -> dict[str, list[str]]:
    """The keys at which two checkpoints differ, under the words that say how."""
    found = {
        "lacks": sorted(expected.keys() - saved.keys()),
        "has the foreign": sorted(saved.keys() - expected.keys()),
        "has other values for": sorted(
            key
            for key in expected.keys() & saved.keys()
            if not same_bits(saved[key], expected[key])
        ),
    }
    return {how: keys for how, keys in found.items() if keys}
