"""Which sites of a kernel are timed, and what the model calls them with."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..compare.sites import Site, find_sites
from ..core.card import Use
from ..model.quiet import quietly
from .contenders import Contenders, longest_sequence, model_inputs
from .liger import Liger

MOST_DECODING_ROWS = 64  # up to here, rows are sequences of one token
SEQUENCE = 2048

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def sites_to_time(models: Contenders, uses: Sequence[Use]) -> list[Site]:
    """One site for each kernel and each size of module that it replaces."""
    sites = find_sites(models.kernel, models.stock, uses)
    inside_a_kernel = tuple(f"{site.place}." for site in sites)
    chosen: dict[object, Site] = {}
    for site in sites:
        # A kernel inside another, such as the head norms of an attention, is timed with that one.
        if not site.place.startswith(inside_a_kernel):
            stock = site.stock_modules(models.stock)
            sizes = tuple(p.shape for module in stock for p in module.parameters())
            chosen.setdefault((site.use.layer, sizes), site)
    return list(chosen.values())


def liger_at(liger: Liger, site: Site) -> list[Any]:
    """Liger replaces a function, such as the rotary embedding, by rebinding its global name."""
    rebound = {type(getattr(*where)): new for where, new in liger.patches.items()}
    return [rebound.get(type(module), module) for module in site.stock_modules(liger.model)]


def arguments_at(model: nn.Module, site: Site, rows: int) -> Arguments:
    """What the site is called with when `model` runs on so many tokens, with no cache."""
    longest = 1 if rows <= MOST_DECODING_ROWS else longest_sequence(model, SEQUENCE)
    tokens = next(length for length in range(min(rows, longest), 0, -1) if rows % length == 0)
    seen: list[Arguments] = []

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.append((args, kwargs))
        raise _Reached

    first = site.stock_modules(model)[0]
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    for media in (False, True):  # a tower is timed on one image or clip for each sequence
        inputs = model_inputs(model, rows // tokens, tokens, media)
        hook = first.register_forward_pre_hook(stop, with_kwargs=True)
        with hook, contextlib.suppress(_Reached), quietly(), torch.no_grad():
            model(**inputs, **{"use_cache": False} if takes_cache else {})
        if seen:
            return seen[0]
    raise LookupError(f"the model doesn't call {site.place} on this input")


class _Reached(Exception):
    """Stops the model at the site, since the rest of it needn't run."""
