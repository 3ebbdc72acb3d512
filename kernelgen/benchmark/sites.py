"""Where the loader put each kernel, what stood there before, and what the model calls it with."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..card import Use
from ..model.quiet import quietly
from .liger import Liger
from .models import Models, longest_sequence, model_inputs

MOST_DECODING_ROWS = 64  # up to here, rows are sequences of one token
SEQUENCE = 2048

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Site:
    layer: str
    path: str  # of the kernel's module
    replaces: tuple[str, ...]  # the stock modules, each feeding the next


def find_sites(models: Models, uses: Sequence[Use]) -> list[Site]:
    """One site for each kernel and each size of module that it replaces."""
    keys = {use.layer: use.key for use in uses}
    stock = dict(_modules(models.stock))
    sites: dict[object, Site] = {}
    taken: list[str] = []
    for path, module in _modules(models.kernel):
        layer = getattr(vars(module).get("_kernel_repo"), "layer_name", None)
        # A kernel inside another, such as the head norms of an attention, is timed with that one.
        if layer not in keys or path.startswith(tuple(taken)):
            continue
        taken.append(f"{path}.")
        key, parent = keys[layer], path.rpartition(".")[0]
        replaces: tuple[str, ...] = (path,)
        if not isinstance(key, str):
            replaces = tuple(f"{parent}.{child.rpartition('.')[2]}" for _, child in key)
        sizes = tuple(p.shape for name in replaces for p in stock[name].parameters())
        sites.setdefault((layer, sizes), Site(layer, path, replaces))
    return list(sites.values())


def modules_at(model: nn.Module, paths: Sequence[str]) -> list[nn.Module]:
    modules = dict(_modules(model))
    return [modules[path] for path in paths]


def liger_at(liger: Liger, paths: Sequence[str]) -> list[Any]:
    """Liger replaces a function, such as the rotary embedding, by rebinding its global name."""
    rebound = {type(getattr(*where)): new for where, new in liger.patches.items()}
    return [rebound.get(type(module), module) for module in modules_at(liger.model, paths)]


def arguments_at(model: nn.Module, site: Site, rows: int) -> Arguments:
    """What the site is called with when `model` runs on so many tokens, with no cache."""
    longest = 1 if rows <= MOST_DECODING_ROWS else longest_sequence(model, SEQUENCE)
    tokens = next(length for length in range(min(rows, longest), 0, -1) if rows % length == 0)
    seen: list[Arguments] = []

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.append((args, kwargs))
        raise _Reached

    [first] = modules_at(model, site.replaces[:1])
    inputs: dict[str, Any] = model_inputs(model, rows // tokens, tokens)
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    hook = first.register_forward_pre_hook(stop, with_kwargs=True)
    with hook, contextlib.suppress(_Reached), quietly(), torch.no_grad():
        model(**inputs)
    if not seen:
        raise LookupError(f"the model doesn't call {site.replaces[0]} on this input")
    return seen[0]


class _Reached(Exception):
    """The rest of the model needn't run."""


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module, and every function that the loader can replace, which it holds as a module."""
    for path, module in model.named_modules():
        yield path, module
        for name, function in vars(module).get("_kernel_funcs", {}).items():
            yield f"{path}.{name}", function
