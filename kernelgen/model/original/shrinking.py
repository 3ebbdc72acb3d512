"""Finding other sizes at which an example still runs. Each is tried on the meta device."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..nested import tensors_in
from .example import META, Example, called
from .sizes import Sizes

SMALL = 2**14  # numbers in an example's largest tensor, up to which it is taken as it is
AFFORDABLE = 2**16
LARGEST_SETTING = 8  # a smaller argument is more likely an axis, a stride or a window than a size
MOST_WEIGHTS = 2**28  # in one tensor. A check holds several copies of it, some in float64
MOST_NUMBERS = 2**25  # in one tensor of an example that is run for a proof
_RESHAPES = (torch.reshape, Tensor.reshape, Tensor.view, Tensor.unflatten)
MOST_STEPS = 2000
# For the rows and for each other size, by the largest rank among the inputs.
_AIMS = {1: (13, 601), 2: (13, 83), 3: (3, 21), 4: (3, 11), 5: (3, 5)}


class _Aim(NamedTuple):
    size: int
    # Different sizes had better stay different, so that a kernel can't confuse two axes unseen.
    # That is given up if it takes too many numbers.
    is_tight: bool = False
    any_steps: bool = False  # the code may take other steps than at its own sizes


@dataclass(frozen=True)
class Outline:
    """The shapes in one run: of the inputs and weights, and of the result of each step."""

    inputs: list[tuple[int, ...]]
    weights: list[tuple[int, ...]]
    steps: list[tuple[int, ...]]
    regroupings: list[set[tuple[int, int]]]  # see `_Steps`
    error: Exception | None  # the meta device has no values, so right code may stop there too

    @property
    def largest(self) -> int:
        return max(map(math.prod, [*self.inputs, *self.weights, *self.steps]), default=0)

    def is_within(self, most: int) -> bool:
        """Weights may be larger, since PyTorch's own kernels read the large ones."""
        activations = max(map(math.prod, [*self.inputs, *self.steps]), default=0)
        return activations <= most and self.largest <= min(32 * most, MOST_WEIGHTS)

    def goes_as_far_as(self, other: "Outline") -> bool:
        alike = type(self.error) is type(other.error) and len(self.steps) == len(other.steps)
        return self.error is None or alike

    def traces_like(self, other: "Outline", any_steps: bool) -> bool:
        """A size of one broadcasts, so the tracer would take other steps for it."""
        pairs = [*zip(self.inputs + self.weights, other.inputs + other.weights, strict=False)]
        if len(self.steps) == len(other.steps) and self.regroupings == other.regroupings:
            pairs += zip(self.steps, other.steps, strict=True)
        elif not (any_steps or other.error):  # a branch on a size, or a loop over one
            return False
        return all([min(n, 2) for n in a] == [min(n, 2) for n in b] for a, b in pairs)


class _Steps(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[int, ...]] = []
        # For each reshape, where its two shapes divide the elements alike. A size of -1 would let
        # the code run on though a width is no longer the product of the heads and their size.
        self.regroupings: list[set[tuple[int, int]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.shapes) > MOST_STEPS:
            raise TimeoutError("It loops over a long axis.")
        result = func(*args, **kwargs or {})
        self.shapes += [tuple(tensor.shape) for tensor in tensors_in(result)]
        if func in _RESHAPES and args:
            old, new = (enumerate(accumulate(t.shape, operator.mul)) for t in (args[0], result))
            self.regroupings.append({(i, j) for (i, a), (j, b) in product(old, new) if a == b})
        return result


class Shrinker:
    def __init__(self, example: Example) -> None:
        self.example = example
        self.call = example.build(Sizes(), META)
        self.full = self._outline(Sizes())
        self.shapes = [t.shape for t in tensors_in((self.call.args, self.call.kwargs))]
        given = example.init_arguments(Sizes(), META), self.call.args, self.call.kwargs
        self.settings = {number for number in _integers(given) if number > 1}

    def outline(self, sizes: Sizes) -> Outline | None:
        """None if the example doesn't run at these sizes."""
        try:
            found = self._outline(sizes)
        except Exception:  # a class may refuse a size in any way
            return None
        return found if found.goes_as_far_as(self.full) else None

    def _outline(self, sizes: Sizes) -> Outline:
        call, steps, error = self.example.build(sizes, META), _Steps(), None
        try:
            with META, steps:
                called(call)
        except Exception as raised:
            error = raised
        given = (call.args, call.kwargs), [*call.module.parameters(), *call.module.buffers()]
        inputs, weights = ([tuple(tensor.shape) for tensor in tensors_in(part)] for part in given)
        return Outline(inputs, weights, steps.shapes, steps.regroupings, error)

    def _fits(self, sizes: Sizes, any_steps: bool = False) -> bool:
        return bool((found := self.outline(sizes)) and found.traces_like(self.full, any_steps))

    @cached_property
    def free_rows(self) -> Sizes:
        """The example's own sizes, with the first one set apart if nothing else depends on it."""
        rows = self.shapes[0][0] if self.shapes and len(self.shapes[0]) > 1 else 0
        apart = Sizes(rows=(rows, rows))
        return apart if rows and self.outline(apart.with_rows(3 + (rows == 3))) else Sizes()

    @cached_property
    def variable(self) -> list[int]:
        """The other sizes that may change, smallest first."""
        rows = self.free_rows.rows
        inputs = {n for s in self.shapes for i, n in enumerate(s) if i or not rows or n != rows[0]}
        weights = {size for shape in self.full.weights for size in shape}
        tied = {number for number in self.settings if any(w % number == 0 for w in weights)}
        fixed = {number for number in self.settings - inputs if number <= LARGEST_SETTING}
        return sorted((inputs | tied) - fixed - {0, 1})

    @cached_property
    def small(self) -> Sizes:
        start = self.free_rows
        if self.full.largest <= SMALL:
            return start
        rows, aim = _AIMS[min(max([1, *map(len, self.shapes)]), max(_AIMS))]
        if start.rows and start.rows[0] > rows and self._fits(start.with_rows(rows)):
            start = start.with_rows(rows)
        best = self._shrunk(start, _Aim(aim))
        if self._largest(best) > AFFORDABLE:
            best = min(best, self._shrunk(start, _Aim(4, is_tight=True)), key=self._largest)
        if self._largest(best) > MOST_NUMBERS // 8:
            best = min(best, self._shrunk(start, _Aim(aim, any_steps=True)), key=self._largest)
        return best

    def _largest(self, sizes: Sizes) -> int:
        return (self.outline(sizes) or self.full).largest

    def _shrunk(self, start: Sizes, aim: _Aim) -> Sizes:
        large = [size for size in self.variable if size > max(aim.size, LARGEST_SETTING)]
        at_once = start
        for size in large:
            at_once = at_once.changed({size: next(self._smaller(size, aim, at_once), size)})
        fits = partial(self._fits, any_steps=aim.any_steps)
        if fits(at_once):
            return at_once

        sizes = start
        for size in large:
            if size not in sizes.table:
                moves = self._moves(size, aim, sizes, [n for n in large if n > size])
                sizes = next(filter(fits, map(sizes.changed, moves)), sizes)
        return sizes

    def _moves(self, size: int, aim: _Aim, sizes: Sizes, larger: list[int]) -> Iterator[Any]:
        """`size` alone, and then with the sizes that may have been computed from it."""
        targets = list(self._smaller(size, aim, sizes))
        yield from ({size: target} for target in targets)
        for target, power in product(targets[:3], (1, 2, 3)):
            parts = {n: divmod(sizes.of(n), size**power) for n in larger}
            multiples = {n: times * target**power for n, (times, rest) in parts.items() if not rest}
            shifted = {n: n - size + target for n in larger if n - size <= LARGEST_SETTING}
            for followers in (multiples, shifted if power == 1 else {}):
                yield from ({size: target, old: new} for old, new in followers.items())
                if len(followers) > 1:
                    yield {size: target, **followers}

    def _smaller(self, size: int, aim: _Aim, sizes: Sizes) -> Iterator[int]:
        return (target for target in self._near(size, aim, sizes, 2) if target < size)

    def _near(self, size: int, aim: _Aim, sizes: Sizes, factor: int) -> Iterator[int]:
        """From `aim` upwards, with more and more of the factors that `size` has.

        What a setting divides, as the groups do the channels, it still divides at least twice.
        """
        divisors = [n for n in self.settings if n < size and size % n == 0]
        divisors = [
            n
            for n in divisors
            if size in self.settings or (n <= LARGEST_SETTING and not aim.is_tight)
        ]
        unit = math.lcm(*map(sizes.of, divisors))
        # A target that is also a size of the example would be changed a second time.
        taken = {*self.variable, *(sizes.rows or ())} - {size}
        taken |= set() if aim.is_tight else {*sizes.table.values()}
        for attempt, common in enumerate([factor, 12, *(105 * 2**k for k in range(3, 9))]):
            step = math.lcm(unit, math.gcd(size, common))
            target = math.ceil(max(aim.size * 1.5**attempt, 2 * unit) / step) * step
            while target in taken:
                target += step
            taken.add(target)
            yield target

    def near(self, size: int, aim: int, most: int) -> Sizes | None:
        """`small`, with one size as near to `aim` as the code allows."""
        tried = chain([aim], self._near(size, _Aim(aim), self.small, 1))
        for sizes in (self.small.changed({size: target}) for target in list(tried)[:4]):
            if self.outline(sizes):
                return self._within(sizes, most)
        return None

    def _within(self, sizes: Sizes, most: int) -> Sizes | None:
        """With fewer rows, if need be."""
        for tried in (sizes, sizes.with_rows(2)):
            if (found := self.outline(tried)) and found.is_within(most):
                return tried
        return None

    def true(self, most: int) -> dict[str, Sizes | None]:
        """The example's own sizes: all at once, or else one at a time. None where too large."""
        if self.full.is_within(most):
            return {"": self.free_rows}
        small = self.small
        free = [n for n in small.table if self._fits(small.changed({n: n}))]
        groups = [*([n] for n in free), sorted(small.table.keys() - free)]  # the last are tied
        each = {
            f"size {' with '.join(map(str, group))}": self._within(
                small.changed({n: n for n in group}), most
            )
            for group in filter(None, groups)
        }
        if (rows := small.rows) and rows[0] != rows[1]:
            many = small.with_rows(rows[0])
            each[f"{rows[0]} rows"] = many if self._within(many, most) is many else None
        return each or {"sizes": None}


def _integers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _integers(item)
