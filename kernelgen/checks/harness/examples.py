"""The subject of the checks where there is no model: each kernel beside its original's example."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch

from ...compare.module import in_float32, repeatable, spread, spreadable, takes_any_values
from ...compare.sites import Site
from ...compare.tensors import Tensors
from ...core.card import Use
from ...loading.original import originals_of, with_kernels
from ...model import Call
from ...model.nested import tensors_in
from ...model.original import Original
from ...model.original.sizes import Sizes
from .cases import SOME, LayerCase
from .pairs import Arguments, Pair
from .subject import Subject
from .verdict import Failed, Skipped, StockFailed, by_stock, failing_as, shared

AWKWARD = (1, 7, 131, 4097, 40_001)
_NOT_BOUND = "`KERNELS` or `__all__` in __init__.py lacks it, or the code in original/ has changed."


@dataclass(frozen=True)
class _NoModels:
    setup: Subject

    def translate(self, tensors: Tensors) -> Tensors:
        return tensors


@dataclass(frozen=True, eq=False)
class ExamplePair(Pair):
    """A case's batch and tokens say how many rows the example gets, where those are free."""

    differentiable: bool = True

    @property
    def label(self) -> str:
        trains = any(part.training for part in self.stock.modules())
        return self.site.use.layer + " in train()" * trains + f" at {self.note}" * bool(self.note)

    @property
    def has_backward(self) -> bool:
        return self.differentiable and super().has_backward

    def describe(self, case: LayerCase) -> str:
        given = tensors_in(self.recorded(*case.size))
        shapes = " and ".join("x".join(map(str, t.shape)) or "a scalar" for t in given[:3])
        return f"{self.label}, {shapes}, {str(case).partition(', ')[2]}"

    def arguments(self, batch: int, tokens: int, padded: bool = False) -> Arguments:
        return self.recorded(batch, tokens)

    def running(self, module: torch.nn.Module) -> Any:
        return repeatable(module)


class ExampleSubject(Subject):
    @property
    def most_numbers(self) -> int:
        """In one input or result, at the example's own sizes. Other cases get a part of that."""
        return 2**27 if self.gpu else 2**23 if self.options.full else 2**20

    @shared
    def originals(self) -> dict[Use, Original]:
        if self.package.project is None:
            raise Skipped("The code that it was made from stays in its project, so check that.")
        by_layer = originals_of(self.package)
        if unknown := [use.layer for use in self.layers if use.layer not in by_layer]:
            raise Failed(
                f"Nothing says what {unknown[0]} was made from.",
                "its [[kernel]] in kernelgen.toml has another `layer`, or is missing.",
            )
        self.step("Making the example small", timed=False)
        for original in by_layer.values():
            original.small  # noqa: B018  (its errors are the owner's to fix, so they end the run)
        self.step("")
        return {use: by_layer[use.layer] for use in self.layers}

    @shared
    def pairs(self) -> list[Pair]:
        return [p for use, o in self.originals.items() for p in self._pairs(use, o.shrinker.small)]

    @property
    def true_pairs(self) -> list[Pair]:
        """The same, since `sizes` has the example's own."""
        return self.pairs

    @shared
    def true(self) -> dict[Use, dict[str, Sizes | None]]:
        most = self.most_numbers
        return {use: original.shrinker.true(most) for use, original in self.originals.items()}

    def at_true_sizes(self) -> Iterator[Pair]:
        for use, by_name in self.true.items():
            for name, sizes in by_name.items():
                if sizes is not None:
                    yield from self._pairs(use, sizes, f"the example's {name or 'sizes'}")

    def at_awkward_sizes(self) -> Iterator[Pair]:
        """Each size in turn takes each value, or the nearest that the code allows."""
        most = min(self.most_numbers // 4, 2**22)
        for use, original in self.originals.items():
            for aim, size in product(AWKWARD, original.shrinker.variable):
                if sizes := original.shrinker.near(size, aim, most):
                    with suppress(StockFailed):
                        yield from self._pairs(use, sizes, f"{sizes.of(size)} in place of {size}")

    @shared
    def _spreadable(self) -> dict[Use, set[int]]:
        return {use: spreadable(in_float32(o.small)) for use, o in self.originals.items()}

    @shared
    def _takes_any_values(self) -> dict[Use, bool]:
        return {use: takes_any_values(in_float32(o.small)) for use, o in self.originals.items()}

    def example(self, use: Use, sizes: Sizes | None = None) -> Call:
        """Its values are spread, wherever the code takes that."""
        original, device = self.originals[use], torch.device(self.device)
        with by_stock():
            sizes = original.shrinker.small if sizes is None else sizes
            call = in_float32(original.example.build(sizes, device, self.options.seed))
        return spread(call, self._spreadable[use], self.options.seed)

    def kernel(self, use: Use, stock: torch.nn.Module) -> torch.nn.Module:
        with failing_as(_NOT_BOUND, self.package):
            return with_kernels(self.loadable, copy.deepcopy(stock), use.layer)

    def _pairs(self, use: Use, sizes: Sizes, note: str = "") -> Iterator[Pair]:
        """A batch norm has other kernels in `train()`. Dropout stays off, and `train` tries it."""
        yield (pair := self.pair(use, sizes, note))
        if _norms_with_statistics(pair.stock):
            stock, kernel = copy.deepcopy((pair.stock, pair.kernel))
            for norm in (*_norms_with_statistics(stock), *_norms_with_statistics(kernel)):
                norm.train()
            yield replace(pair, stock=stock, kernel=kernel)

    def pair(self, use: Use, sizes: Sizes, note: str = "") -> ExamplePair:
        """With a `note`, the sizes are kept as they are for every case."""
        stock = self.example(use, sizes)
        kernel = self.kernel(use, stock.module)
        given = tensors_in((stock.args, stock.kwargs))
        with_rows = cache(partial(self._arguments, use, sizes, stock))
        return ExamplePair(
            Site(use, "", kernel),
            stock.module,
            kernel,
            _NoModels(self),  # type: ignore[arg-type]
            lambda batch, tokens: with_rows(None if note else batch * tokens),
            width=given[0].shape[-1] if given and given[0].ndim else 1,
            by_row=False,
            note=note,
            takes_any_values=self._takes_any_values[use],
            overwrites=self.originals[use].overwrites,
            differentiable=self.originals[use].is_differentiable,
        )

    def _arguments(self, use: Use, sizes: Sizes, stock: Call, rows: int | None) -> Arguments:
        original = self.originals[use]
        # Most cases have few rows, and there are many of them.
        most = self.most_numbers // (8 if rows and rows > math.prod(SOME) else 64)
        for count in _fewer(rows) if rows is not None and sizes.rows else ():
            outline = original.shrinker.outline(other := sizes.with_rows(count))
            if outline and (count <= 2 or outline.is_within(most)):
                with by_stock():
                    device, seed = torch.device(self.device), self.options.seed + count
                    args, kwargs = original.example.arguments(other, device, seed)
                stock = in_float32(replace(stock, args=args, kwargs=kwargs))
                if rows != math.prod(SOME):  # which keeps the example's own kind of values
                    stock = spread(stock, self._spreadable[use], seed)
                break
        return stock.args, stock.kwargs


def _norms_with_statistics(module: torch.nn.Module) -> list[torch.nn.Module]:
    return [part for part in module.modules() if getattr(part, "track_running_stats", False)]


def _fewer(rows: int) -> Iterator[int]:
    yield rows
    while rows > 2:
        yield (rows := max(rows // 2, 2))
