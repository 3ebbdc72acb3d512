"""A pair at other widths than the twin's: the model's true ones, or awkward ones.

A whole model of true size would be too large, so the modules are built alone, from the arguments
that the true model gives them.
"""

import copy
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.monkey_patching import apply_patches

from ...errors import Refused
from .models import Models
from .pairs import Chain, Pair, find_pairs, layout_of
from .tensors import normal
from .verdict import StockFailed, by_stock, failing_as

if TYPE_CHECKING:
    from .subject import Subject

# What keeps a check without a GPU inside its minute and its 2 GB.
CAPPED_MATRIX = 2**18
CAPPED_PARAMETERS = 12_000_000
CAPPED_TWIN_WIDTH = 1024

_NOT_TRUE = "not tried at the model's own width"


def at_true_size(subject: "Subject") -> list[Pair]:
    """Each pair at the model's own width, or else as it is, with a note that says so."""
    pairs = []
    for pair in subject.pairs:
        if pair.by_row:
            try:
                width = _true_width(pair, _true_paths(pair))
                inner = max(CAPPED_MATRIX // width // 64, 1) * 64 if subject.capped else None
                pairs.append(resized(pair, width, inner))
            except StockFailed as reason:
                pairs.append(replace(pair, note=f"{_NOT_TRUE}. {reason}"))
    if not all(pair.by_row for pair in subject.pairs):
        pairs += _from_wide_twin(subject)
    return pairs


def resized(pair: Pair, width: int, inner: int | None) -> Pair:
    """`pair` for rows of `width`, with no other size of a parameter above `inner`."""
    subject = pair.models.subject
    subject.step(f"Building {replace(pair, width=width).label}")
    paths = _true_paths(pair)
    modules = [subject.skeleton.model.get_submodule(path) for path in paths]
    true_width = _true_width(pair, paths)
    others = {size for m in modules for p in m.parameters() for size in p.shape} - {true_width}
    cut = {size: inner for size in others if inner and size > inner}
    sizes = cut | {true_width: width}

    with by_stock():
        with torch.device("meta"):
            outline = nn.ModuleList(_build(subject, path, sizes) for path in paths)
        if subject.capped and sum(p.numel() for p in outline.parameters()) > CAPPED_PARAMETERS:
            raise StockFailed("It is too large without a GPU or --full.")
        with torch.device(subject.device):
            stock = _like(pair.stock, paths, [_build(subject, path, sizes) for path in paths])
        _randomise(stock, pair.stock, subject.options.seed)

    with failing_as("the Layout can't be built at this width.", subject.package):
        with torch.device(subject.device):
            kernel = _build_kernel(pair, paths, sizes)
        kernel.load_state_dict(pair.translate(stock.state_dict()))
    note = f"inner width {max(cut)} cut to {inner}" if cut else ""
    return replace(pair, stock=stock, kernel=kernel, width=width, note=note)


def _from_wide_twin(subject: "Subject") -> list[Pair]:
    """Arguments such as attention's come only from running a model, so this takes a wider twin."""
    true = getattr(subject.source.config.get_text_config(), "hidden_size", CAPPED_TWIN_WIDTH)
    hidden = min(true, CAPPED_TWIN_WIDTH) if subject.capped else true
    try:
        pairs = find_pairs(Models(subject, hidden_size=hidden))
    except (Refused, StockFailed):
        return [replace(pair, note=_NOT_TRUE) for pair in subject.pairs if not pair.by_row]
    note = f"in a twin of hidden size {hidden}"
    return [replace(pair, note=note) for pair in pairs if not pair.by_row]


def _true_paths(pair: Pair) -> list[str]:
    """Where the true model has the same modules. Its layers are numbered differently."""
    skeleton, site = pair.models.subject.skeleton, pair.site
    kinds = [type(module) for module in site.stock_modules(pair.models.stock)]
    pattern = re.sub(r"(?<=\.)\d+(?=\\\.|$)", r"\\d+", re.escape(site.path))
    for path in sorted(skeleton.init_arguments, key=lambda path: path != site.path):
        if re.fullmatch(pattern, path):
            there = replace(site, path=path)
            if [type(m) for m in there.stock_modules(skeleton.model)] == kinds:
                return [] if site.function else there.stock_paths
    raise StockFailed("The true model has no such module.")


def _true_width(pair: Pair, paths: list[str]) -> int:
    subject = pair.models.subject
    small = pair.site.stock_modules(pair.models.stock)
    for path, module in zip(paths, small, strict=False):
        true = dict(subject.skeleton.model.get_submodule(path).named_parameters())
        for name, parameter in module.named_parameters():
            if pair.width in parameter.shape and name in true:
                return true[name].shape[parameter.shape.index(pair.width)]
    given = [v for path in paths for v in subject.skeleton.init_arguments[path].arguments.values()]
    hidden = getattr(subject.source.config.get_text_config(), "hidden_size", pair.width)
    return next((value for value in given if type(value) is int), hidden)


def _build(subject: "Subject", path: str, sizes: Mapping[int, int], cls: Any = None) -> nn.Module:
    if cls is None:  # looked up afresh, as the model's own code would, so that patches apply
        stock = type(subject.skeleton.model.get_submodule(path))
        cls = getattr(sys.modules[stock.__module__], stock.__name__, stock)
    bound = subject.skeleton.init_arguments[path]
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
    if not isinstance(small, Chain):
        return (modules[0] if modules else copy.deepcopy(small)).float().eval()
    by_name = {path.rpartition(".")[2]: m for path, m in zip(paths, modules, strict=True)}
    children = {name: by_name[name] for name, _ in small.named_children()}
    return Chain(children, host=next(iter(by_name))).float().eval()


def _build_kernel(pair: Pair, paths: list[str], sizes: Mapping[int, int]) -> nn.Module:
    if not paths:
        return copy.deepcopy(pair.kernel)
    subject, cls = pair.models.subject, type(pair.kernel)
    other_layouts = {
        use.key: layout_of(layer)
        for use, layer in subject.layers.items()
        if use != pair.site.use and isinstance(use.key, str) and layout_of(layer)
    }
    with apply_patches(other_layouts):
        if isinstance(pair.stock, Chain):
            kernel = cls(*(_build(subject, path, sizes) for path in paths))
        else:
            kernel = _build(subject, paths[0], sizes, cls)
    for name, loaded in pair.kernel.named_modules():
        if "forward" in vars(loaded):  # what `kernelize` did
            module = kernel.get_submodule(name)
            module.forward = MethodType(loaded.forward.__func__, module)
    return kernel.float().eval()


@torch.no_grad()
def _randomise(module: nn.Module, twin: nn.Module, seed: int) -> None:
    """Vectors spread like the twin's, and matrices that keep activations near one."""
    small = dict(twin.named_parameters())
    for index, (name, parameter) in enumerate(module.named_parameters()):
        noise = normal(parameter.shape, seed + 100 + index, parameter.device)
        if parameter.ndim > 1:
            parameter.copy_(noise * max(parameter.shape[-2:]) ** -0.5)
        else:
            parameter.copy_(small[name].mean() + 0.3 * noise)
