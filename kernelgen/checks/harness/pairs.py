"""Each kernel's module, as the real loader made it, beside the stock modules that it replaces."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from kernels import get_kernelized_layers
from torch import nn

from ...card import Use
from .models import Models
from .tensors import Tensors, map_tensors, normal, tensors_in
from .verdict import Failed, by_stock

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Site:
    """A place in the loaded model where a kernel took over."""

    use: Use
    path: str
    module: nn.Module
    function: str | None = None  # its registered name, when the module stands for a function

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
        # `kernels` lists kernelized functions, but has no public way to a stock model's own.
        return [modules[0]._kernel_funcs[self.function]] if self.function else modules


class Chain(nn.Module):
    """The children of a fusion, in the order that they run. `host` gets the caller's arguments."""

    def __init__(self, children: Mapping[str, nn.Module], host: str) -> None:
        super().__init__()
        self._host = host
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = tensors_in((args, kwargs))[0]
        for name, child in self.named_children():
            if name == self._host:
                args, kwargs = with_first_tensor((args, kwargs), x)
                x = child(*args, **kwargs)
            else:
                x = child(x)
        return x


@dataclass(frozen=True, eq=False)
class Pair:
    site: Site
    stock: nn.Module
    kernel: nn.Module
    models: Models
    recorded: Callable[[int, int], Arguments]  # what the model passes, for a batch and a length
    width: int
    # Whether it takes one tensor and treats each row alone. Then any shape is a fair input.
    by_row: bool
    note: str = ""  # how it falls short of the true size

    @property
    def label(self) -> str:
        place = f"{self.site.path}{f'.{self.site.function}' if self.site.function else ''}"
        return f"{self.site.use.layer} at {place}, width {self.width}"

    @property
    def has_backward(self) -> bool:
        return bool(getattr(self.models.subject.layers[self.site.use], "has_backward", True))

    @property
    def can_compile(self) -> bool:
        return bool(getattr(self.models.subject.layers[self.site.use], "can_torch_compile", False))

    def arguments(self, batch: int, tokens: int) -> Arguments:
        if not self.by_row:
            return self.recorded(batch, tokens)
        seen = self.recorded(*FIRST_SIZE)
        rank, subject = tensors_in(seen)[0].ndim, self.models.subject
        rows = (batch * tokens,) if rank == 2 else (batch, tokens, *[1] * (rank - 3))
        x = normal((*rows, self.width), subject.options.seed + batch + tokens, subject.device)
        return with_first_tensor(seen, x.requires_grad_())

    def translate(self, tensors: Tensors) -> Tensors:
        """From the names and shapes of the stock parameters to those of the kernel's."""
        path = self.site.path
        prefix = path.rpartition(".")[0] if isinstance(self.stock, Chain) else path
        converted = self.models.translate({f"{prefix}.{n}": t for n, t in tensors.items()})
        return {name.removeprefix(f"{path}."): tensor for name, tensor in converted.items()}


FIRST_SIZE = (2, 3)


def layout_of(layer: type) -> Any:
    """The Layout that Transformers will find for this kernel class, if any."""
    return getattr(sys.modules[layer.__module__], f"{layer.__name__}Layout", None)


def find_sites(model: nn.Module, models: Models) -> list[Site]:
    kernelized = get_kernelized_layers(model)
    places = [(path, None, found) for path, found in kernelized.layers.items()]
    places += [(path, name, found) for (path, name), found in kernelized.funcs.items()]
    sites = []
    for path, function, found in places:
        uses = [use for use in models.subject.layers if use.layer == found.repo.layer_name]
        choices = [Site(use, path, found.module, function) for use in uses]
        sites.append(next((site for site in choices if _key_fits(site, models)), choices[0]))
    return sites


def _key_fits(site: Site, models: Models) -> bool:
    """Several keys may name one layer, and the loader doesn't say which of them took effect."""
    if not isinstance(site.use.key, str):
        return bool(re.fullmatch(site.use.key[0][1].replace("*", r"\w+"), site.path))
    return any(
        re.search(site.use.key, type(module).__name__)
        or site.use.key == getattr(module, "kernel_layer_name", None)
        for module in site.stock_modules(models.stock)
    )


def find_pairs(models: Models) -> list[Pair]:
    """One pair for each kind of place where a kernel runs."""
    models.kernel  # noqa: B018  (its failure is the better message)
    sites = find_sites(models.load(), models)  # modules that have never run
    everywhere = [module for site in sites for module in site.stock_modules(models.stock)]
    record = cache(partial(_record, models, everywhere))
    pairs: dict[object, Pair] = {}
    for site in sites:
        modules = site.stock_modules(models.stock)
        calls = record(*FIRST_SIZE)
        if not modules or not all(module in calls for module in modules):
            continue
        given = tensors_in(calls[modules[0]])
        kind = (site.use, *map(_kind, modules), *((t.ndim, t.shape[-1:]) for t in given))
        if given and kind not in pairs:
            stock = _chain(site, modules, list(calls)) if len(modules) > 1 else modules[0]
            recorded = partial(lambda host, *size: record(*size)[host], modules[0])
            by_row = _treats_rows_alone(stock, calls[modules[0]])
            width = given[0].shape[-1]
            pairs[kind] = Pair(site, stock, site.module, models, recorded, width, by_row)
    if unused := set(models.subject.layers) - {pair.site.use for pair in pairs.values()}:
        raise Failed(
            f"The model never calls what {', '.join(sorted(u.layer for u in unused))} replaces.",
            "the key names a module that this model doesn't run.",
        )
    return list(pairs.values())


def with_first_tensor(arguments: Arguments, tensor: torch.Tensor) -> Arguments:
    replacements = [tensor]
    return map_tensors(lambda old: replacements.pop() if replacements else old, arguments)


def without_cache(model: Any) -> dict[str, bool]:
    parameters = inspect.signature(model.forward).parameters
    return {"use_cache": False} if "use_cache" in parameters or model.can_generate() else {}


def _record(
    models: Models, modules: Iterable[nn.Module], batch: int, tokens: int
) -> dict[nn.Module, Arguments]:
    """The arguments of each module's first call, in the order of those calls."""
    calls: dict[nn.Module, Arguments] = {}

    def keep(module: nn.Module, *arguments: Any) -> None:
        if module not in calls:
            calls[module] = map_tensors(_own_copy, arguments)

    with by_stock(), ExitStack() as hooks, torch.enable_grad():
        for module in set(modules):
            hooks.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        models.stock(**models.inputs(batch, tokens), **without_cache(models.stock))
    return calls


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _kind(module: nn.Module) -> object:
    settings = {k: v for k, v in vars(module).items() if isinstance(v, bool | float | str)}
    return type(module), str(settings), *((n, p.shape) for n, p in module.named_parameters())


def _chain(site: Site, modules: Sequence[nn.Module], order: Sequence[nn.Module]) -> Chain:
    names = [path.rpartition(".")[2] for path in site.stock_paths]
    children = sorted(zip(names, modules, strict=True), key=lambda child: order.index(child[1]))
    return Chain(dict(children), host=names[0]).eval()


@torch.no_grad()
def _treats_rows_alone(stock: nn.Module, arguments: Arguments) -> bool:
    given = tensors_in(arguments)
    if len(given) != 1 or given[0].ndim < 2 or not given[0].is_floating_point():
        return False

    def run(x: torch.Tensor) -> Any:
        args, kwargs = with_first_tensor(arguments, x.clone())
        return copy.deepcopy(stock)(*args, **kwargs)

    last_row = (slice(-1, None),) * (given[0].ndim - 1)
    try:
        whole, alone = run(given[0])[last_row], run(given[0][last_row])
        return whole.shape == alone.shape and torch.allclose(whole, alone, rtol=1e-3, atol=1e-3)
    except Exception:  # it insists on the shape that the model gives it
        return False
