"""Each layer at each true size of the model: its widths, heads, experts and state.

A whole model of true size would be too large. A layer that treats each row alone is rebuilt at
its true width. Its other sizes, and all sizes of other layers, come from more twins, each of which
keeps a few of the model's dimensions true. The true model, on the meta device, says which sizes
there are, so whatever couldn't be tried is known.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, get_args

import torch
from torch import nn

from ...compare.sites import Site
from ...core.card import Use
from ...core.errors import Refused
from ...model.nested import tensors_in
from ...model.twin import twin_with_true_sizes
from ...model.width import Asked, Dimension
from .models import Models
from .pairs import FIRST_SIZE, Pair, find_pairs
from .resize import resized, true_sites, true_width
from .verdict import StockFailed, by_stock

# These keep a check without a GPU inside its minute and its 2 GB.
CAPPED_MATRIX = 2**18
CAPPED_HIDDEN_SIZE = 1024  # tried when the true one is too large
# The most numbers in a twin with every size true, and in any other: capped, and not.
WHOLE_TWIN = {True: 4_000_000, False: 100_000_000}
PARTIAL_TWIN = {True: 32_000_000, False: 400_000_000}

Dimensions = frozenset[Dimension]
_ALL: Dimensions = frozenset(get_args(Dimension)) - {"vocabulary"}
_HEADS: tuple[Dimension, ...] = ("head size", "head count", "inner sizes")
_SIZE_SETTING = re.compile(r"dim|size|head|expert|rank|width|state|group|top_?k|channel")


class TrueSize(NamedTuple):
    """The value of an integer attribute, or the length of one axis of a parameter or buffer."""

    axis: int  # -1 for an attribute, so that those sort first
    name: str
    value: int


class TrueSizes:
    def __init__(self, models: Models, small: list[Pair]) -> None:
        self._models, self._setup, self._small = models, models.setup, small
        self._twin_sites = [
            s for s in models.sites(models.kernel) if s.use in self._setup.replacements
        ]
        self._true_sites = list(self._find_true_sites())
        self._needed: dict[Use, set[TrueSize]] = defaultdict(set)
        for site in self._true_sites:
            self._needed[site.use] |= _sizes_at(site, self._setup.skeleton.model)
        # No parameter shows the sizes that these layers are given, so every twin may matter.
        self._weightless = [pair for pair in small if not list(pair.stock.parameters())]
        self._kept: list[Dimensions] = []
        self.refused: dict[Dimension, str] = {}  # why no twin could keep a dimension true

        self.pairs: list[Pair] = []
        self._add_rebuilt()
        self._add_from_twins()
        tried = {pair.site.use for pair in self.pairs}
        self.pairs += [pair for pair in small if pair.site.use not in tried]

    def untried(self, pairs: list[Pair]) -> dict[Use, list[str]]:
        """The true sizes of each layer that none of `pairs` has, in words."""
        found: dict[Use, list[str]] = defaultdict(list)
        for use, sizes in self._missing(pairs).items():
            by_value = {size.value: size for size in sorted(sizes, reverse=True)}
            found[use] += [f"{size.value} ({size.name})" for size in sorted(by_value.values())]
        hidden = getattr(self._setup.source.config.get_text_config(), "hidden_size", None)
        for use in {pair.site.use for pair in self._weightless}:
            own = [pair for pair in pairs if pair.site.use == use]
            at_hidden = any(pair.by_row and pair.width == hidden for pair in own)
            refused = [name for name in self.refused if name != "hidden size" or not at_hidden]
            found[use] += [f"the true {name}" for name in refused]
        return {use: words for use, words in found.items() if words}

    def _find_true_sites(self) -> Iterator[Site]:
        """They include sites that the twin never runs, such as those of a vision tower."""
        kinds = {
            (s.use, _unnumbered(s.place), *map(type, s.stock_modules(self._models.stock))): s
            for s in self._twin_sites
        }
        for site in kinds.values():
            yield from true_sites(site, self._models)

    def _missing(self, pairs: list[Pair] | None = None) -> dict[Use, set[TrueSize]]:
        missing = {use: set(sizes) for use, sizes in self._needed.items()}
        for pair in [*self._small, *self.pairs] if pairs is None else pairs:
            missing.get(pair.site.use, set()).difference_update(_sizes_of_pair(pair))
        return {use: sizes for use, sizes in missing.items() if sizes}

    def _add_rebuilt(self) -> None:
        by_row = [pair for pair in self._small if pair.by_row]
        for pair in by_row:
            self._rebuild(pair, None)
        # Modules that are alike in the twin can differ in the true model.
        skeleton, seen = self._setup.skeleton.model, set()
        for site in self._true_sites:
            modules = site.stock_modules(skeleton)
            if (kind := (site.use, frozenset(_sizes_at(site, skeleton)))) in seen:
                continue
            seen.add(kind)
            for pair in by_row:
                own = pair.site.stock_modules(self._models.stock)
                if pair.site.use == site.use and _structure(own) == _structure(modules):
                    widths = {p.width for p in self.pairs if p.site.use == site.use}
                    if true_width(pair, site) not in widths:
                        self._rebuild(pair, site)

    def _rebuild(self, pair: Pair, true_site: Site | None) -> None:
        with suppress(StockFailed):  # a twin may still have this size
            width = true_width(pair, true_site)
            inner = max(CAPPED_MATRIX // width // 64, 1) * 64 if self._setup.capped else None
            rebuilt = resized(pair, width, inner, true_site)
            args, kwargs = rebuilt.arguments(1, 1)
            with by_stock(), torch.no_grad():  # the width is a guess, so see that it fits
                rebuilt.stock(*args, **kwargs)
            self.pairs.append(rebuilt)

    def _add_from_twins(self) -> None:
        capped = self._setup.capped
        if not self._keep(*_ALL, most=WHOLE_TWIN[capped]):
            if not capped:
                self._keep("hidden size", *_HEADS)
            self._keep("MLP width")
            self._keep("experts")
            if not self._keep(*_HEADS):
                for dimension in _HEADS:
                    self._keep(dimension)
            if not self._keep("hidden size"):
                self._try_capped_hidden_size()
        # Some sizes are sums or products of several.
        self._keep("hidden size", *_HEADS, parameters_only=True)
        self._keep("vocabulary", parameters_only=True)

    def _keep(
        self, *dimensions: Dimension, most: int | None = None, parameters_only: bool = False
    ) -> bool:
        """Add the pairs of a twin that keeps these true. False if there can be no such twin."""
        true, missing = frozenset(dimensions), self._missing()
        any_twin_matters = bool(self._weightless) and not parameters_only
        if any(true <= kept for kept in self._kept) or not (missing or any_twin_matters):
            return True

        def is_new(pair: Pair) -> bool:
            if _sizes_of_pair(pair) & missing.get(pair.site.use, set()):
                return True
            seen = map(_input_shapes, [*self._small, *self.pairs])
            return not list(pair.stock.parameters()) and _input_shapes(pair) not in seen

        def wanted(outline: nn.Module) -> bool:
            gains = (_sizes_at(s, outline) & missing.get(s.use, set()) for s in self._twin_sites)
            return any_twin_matters or any(gains)

        note = "all sizes true" if true == _ALL else f"true {', '.join(dimensions)}"
        try:
            pairs = pairs_of_twin(self._models, Asked(true=true), note, wanted, most)
        except (Refused, StockFailed) as error:
            if len(dimensions) == 1:
                self.refused[dimensions[0]] = str(error)
            return False
        self._kept.append(true)
        self._add([pair for pair in pairs if is_new(pair)])
        return True

    def _try_capped_hidden_size(self) -> None:
        hidden = getattr(self._setup.source.config.get_text_config(), "hidden_size", 0)
        if hidden > CAPPED_HIDDEN_SIZE and not all(pair.by_row for pair in self._small):
            with suppress(Refused, StockFailed):
                pairs = pairs_of_twin(
                    self._models, Asked(CAPPED_HIDDEN_SIZE), "hidden size cut", bool
                )
                self._add([pair for pair in pairs if not pair.by_row])

    def _add(self, pairs: list[Pair]) -> None:
        tried = {pair.site.use for pair in self.pairs} if self._setup.capped else set()
        self.pairs += [replace(pair, brief=pair.site.use in tried) for pair in pairs]


def pairs_of_twin(
    models: Models,
    asked: Asked,
    note: str,
    wanted: Callable[[nn.Module], bool],
    most: int | None = None,
) -> list[Pair]:
    """Those of a twin with the layers of `models`, and other sizes."""
    setup = models.setup
    setup.step(f"Building a twin: {note}", timed=False)
    twin = twin_with_true_sizes(
        setup.source,
        models.twin,
        asked,
        most_numbers=most or PARTIAL_TWIN[setup.capped],
        wanted=wanted,
        seed=setup.options.seed,
    )
    return [replace(p, note=note) for p in find_pairs(Models(setup, twin))] if twin else []


def _sizes_at(site: Site, model: nn.Module) -> set[TrueSize]:
    modules = site.stock_modules(model)
    if len(modules) < 2:
        return _sizes_of(("", module) for module in modules)
    names = [path.rpartition(".")[2] for path in site.stock_paths]
    return _sizes_of(zip(names, modules, strict=True))


def _sizes_of_pair(pair: Pair) -> set[TrueSize]:
    return _sizes_of([("", pair.stock)])


def _sizes_of(modules: Iterable[tuple[str, nn.Module]]) -> set[TrueSize]:
    sizes = set()
    for prefix, root in modules:
        for path, module in root.named_modules(prefix=prefix):
            where = f"{_unnumbered(path)}." if path else ""
            if isinstance(module, nn.ModuleList):
                sizes.add(TrueSize(-1, _unnumbered(path), len(module)))
            for name, value in vars(module).items():
                if type(value) is int and _SIZE_SETTING.search(name):
                    sizes.add(TrueSize(-1, where + name, value))
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, tensor in own:
                sizes |= {TrueSize(i, where + name, n) for i, n in enumerate(tensor.shape)}
    return sizes


def _input_shapes(pair: Pair) -> object:
    return pair.site.use, [tensor.shape for tensor in tensors_in(pair.arguments(*FIRST_SIZE))]


def _structure(modules: list[nn.Module]) -> object:
    return [(type(module), [name for name, _ in module.named_parameters()]) for module in modules]


def _unnumbered(path: str) -> str:
    return re.sub(r"\b\d+\b", "*", path)
