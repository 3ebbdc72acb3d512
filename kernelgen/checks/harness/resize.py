"""Rebuilding a layer that treats each row alone at another width: a true one, or an awkward one.

The modules are built without a model, from the arguments that the true model gives them.
"""

import copy
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.monkey_patching import apply_patches

from ...compare.sites import Site, layout_of
from ...compare.tensors import normal
from ...compat.transformers import quick_patching
from .models import Models
from .pairs import Pair, StockChain
from .setup import Setup
from .verdict import StockFailed, by_stock, failing_as

CAPPED_PARAMETERS = 12_000_000  # keeps a check without a GPU under 2 GB


def resized(pair: Pair, width: int, inner: int | None, true_site: Site | None = None) -> Pair:
    """`pair` for rows of `width`, with no other size of a parameter above `inner`.

    It is modelled on the true model's modules at `true_site`, or else at the pair's own place.
    """
    setup = pair.setup
    setup.step(f"Building {replace(pair, width=width).label}")
    paths = _true_paths(pair, true_site)
    modules = [setup.skeleton.model.get_submodule(path) for path in paths]
    own_width = _true_width(pair, paths)
    others = {size for m in modules for p in m.parameters() for size in p.shape} - {own_width}
    cut = {size: inner for size in others if inner and size > inner}
    sizes = cut | {own_width: width}

    with by_stock():
        with torch.device("meta"):
            outline = nn.ModuleList(_build(setup, path, sizes) for path in paths)
        if setup.capped and sum(p.numel() for p in outline.parameters()) > CAPPED_PARAMETERS:
            raise StockFailed("It is too large without a GPU or --full.")
        with torch.device(setup.device):
            stock = _like(pair.stock, paths, [_build(setup, path, sizes) for path in paths])
        _randomise(stock, pair.stock, setup.options.seed)

    with failing_as("the Layout can't be built at this width.", setup.package):
        with torch.device(setup.device):
            kernel = _build_kernel(pair, paths, sizes)
        kernel.load_state_dict(pair.translate(stock.state_dict()))
    note = f"inner width {max(cut)} cut to {inner}" if cut else ""
    return replace(pair, stock=stock, kernel=kernel, width=width, note=note)


def true_sites(site: Site, models: Models) -> list[Site]:
    """Where the true model has the stock modules of `site`, in any of its layers."""
    skeleton = models.setup.skeleton
    classes = [type(module) for module in site.stock_modules(models.stock)]
    pattern = re.compile(re.sub(r"(?<=\.)\d+(?=\\\.|$)", r"\\d+", re.escape(site.path)))
    paths = sorted(filter(pattern.fullmatch, skeleton.init_arguments), key=site.path.__ne__)
    places = [replace(site, path=path) for path in paths]
    return [
        p for p in places if classes and [*map(type, p.stock_modules(skeleton.model))] == classes
    ]


def true_width(pair: Pair, true_site: Site | None = None) -> int:
    return _true_width(pair, _true_paths(pair, true_site))


def _true_paths(pair: Pair, true_site: Site | None) -> list[str]:
    for site in [true_site] if true_site else true_sites(pair.site, pair.models):
        return [] if site.function else site.stock_paths
    raise StockFailed("The true model has no such module.")


def _true_width(pair: Pair, paths: list[str]) -> int:
    setup = pair.setup
    small = pair.site.stock_modules(pair.models.stock)
    for path, module in zip(paths, small, strict=False):
        true = dict(setup.skeleton.model.get_submodule(path).named_parameters())
        for name, parameter in module.named_parameters():
            if pair.width in parameter.shape and name in true:
                return true[name].shape[parameter.shape.index(pair.width)]
    given = [v for path in paths for v in setup.skeleton.init_arguments[path].arguments.values()]
    hidden = getattr(setup.source.config.get_text_config(), "hidden_size", pair.width)
    return next((value for value in given if type(value) is int), hidden)


def _build(setup: Setup, path: str, sizes: Mapping[int, int], cls: Any = None) -> nn.Module:
    if cls is None:  # looked up afresh, as the model's own code would, so that patches apply
        stock = type(setup.skeleton.model.get_submodule(path))
        cls = getattr(sys.modules[stock.__module__], stock.__name__, stock)
    bound = setup.skeleton.init_arguments[path]
    return cls(*_with_sizes(bound.args, sizes), **_with_sizes(bound.kwargs, sizes))


def _with_sizes(value: Any, sizes: Mapping[int, int]) -> Any:
    if isinstance(value, PreTrainedConfig):
        value = copy.deepcopy(value)
        vars(value).update(_with_sizes(vars(value), sizes))
    elif type(value) in (tuple, list):
        return type(value)(_with_sizes(item, sizes) for item in value)
    elif type(value) is dict:
        return {key: _with_sizes(item, sizes) for key, item in value.items()}
    return sizes.get(value, value) if type(value) is int else value


def _like(small: nn.Module, paths: list[str], modules: list[nn.Module]) -> nn.Module:
    if not isinstance(small, StockChain):
        return (modules[0] if modules else copy.deepcopy(small)).float().eval()
    by_name = {path.rpartition(".")[2]: m for path, m in zip(paths, modules, strict=True)}
    children = {name: by_name[name] for name, _ in small.named_children()}
    return StockChain(children, host=next(iter(by_name))).float().eval()


def _build_kernel(pair: Pair, paths: list[str], sizes: Mapping[int, int]) -> nn.Module:
    if not paths:
        return copy.deepcopy(pair.kernel)
    setup, cls = pair.setup, type(pair.kernel)
    other_layouts = {
        use.key: layout_of(layer)
        for use, layer in setup.layers.items()
        if use != pair.site.use and isinstance(use.key, str) and layout_of(layer)
    }
    with quick_patching(), apply_patches(other_layouts):
        if isinstance(pair.stock, StockChain):
            kernel = cls(*(_build(setup, path, sizes) for path in paths))
        else:
            kernel = _build(setup, paths[0], sizes, cls)
    for name, loaded in pair.kernel.named_modules():
        if "forward" in vars(loaded):  # `kernelize` bound the kernel's forward here
            module = kernel.get_submodule(name)
            module.forward = MethodType(loaded.forward.__func__, module)
    return kernel.float().eval()


@torch.no_grad()
def _randomise(module: nn.Module, twin: nn.Module, seed: int) -> None:
    """Give vectors the mean of the twin's, and matrices a scale that keeps activations near one."""
    small = dict(twin.named_parameters())
    for index, (name, parameter) in enumerate(module.named_parameters()):
        noise = normal(parameter.shape, seed + 100 + index, parameter.device)
        if parameter.ndim > 1:
            parameter.copy_(noise * max(parameter.shape[-2:]) ** -0.5)
        else:
            parameter.copy_(small[name].mean() + 0.3 * noise)
