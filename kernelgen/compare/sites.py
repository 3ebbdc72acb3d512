"""Where the loader put each kernel in a model, and which stock modules it replaced there."""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from kernels import get_kernelized_layers
from torch import nn

from ..compat.kernels import kernel_functions
from ..core.card import Use


@dataclass(frozen=True)
class Site:
    """A place in the loaded model where a kernel took over."""

    use: Use
    path: str
    module: nn.Module
    function: str | None = None  # its registered name, when the module stands for a function

    @property
    def place(self) -> str:
        return f"{self.path}.{self.function}" if self.function else self.path

    @property
    def stock_paths(self) -> list[str]:
        if isinstance(self.use.key, str):
            return [self.path]
        parent = self.path.rpartition(".")[0]
        return [f"{parent}.{path.rpartition('.')[2]}" for _, path in self.use.key]

    def stock_modules(self, model: nn.Module) -> list[nn.Module]:
        """Empty for a kernel that sits inside another's Layout, where the stock model has none."""
        try:
            modules = [model.get_submodule(path) for path in self.stock_paths]
        except AttributeError:
            return []
        return [kernel_functions(modules[0])[self.function]] if self.function else modules


def find_sites(kernel: nn.Module, stock: nn.Module, uses: Collection[Use]) -> list[Site]:
    """Every site in `kernel`, the model that was loaded with `uses`. Functions come last."""
    kernelized = get_kernelized_layers(kernel)
    places = [(path, None, found) for path, found in kernelized.layers.items()]
    places += [(path, name, found) for (path, name), found in kernelized.funcs.items()]
    sites = []
    for path, function, found in places:
        naming = [use for use in uses if use.layer == found.repo.layer_name]
        choices = [Site(use, path, found.module, function) for use in naming]
        if choices:  # or else it is no kernel, such as the package's switch
            sites.append(next((site for site in choices if _key_fits(site, stock)), choices[0]))
    return sites


def _key_fits(site: Site, stock: nn.Module) -> bool:
    """Several keys may name one layer, and the loader doesn't say which of them took effect."""
    if not isinstance(site.use.key, str):
        return bool(re.fullmatch(site.use.key[0][1].replace("*", r"\w+"), site.path))
    return any(
        re.search(site.use.key, type(module).__name__)
        or site.use.key == getattr(module, "kernel_layer_name", None)
        for module in site.stock_modules(stock)
    )


def layout_of(layer: type) -> Any:
    """The Layout that Transformers will find for this kernel class, if any."""
    return getattr(sys.modules[layer.__module__], f"{layer.__name__}Layout", None)
