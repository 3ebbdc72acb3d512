"""Trying one layer on one case: run the kernel, run the stock modules, and compare."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...compare.exact import in_float64
from ...compare.routing import choices_of, following
from ...compare.tensors import Tensors, cast, gradients, normal, poisoned_memory
from ...compare.tolerance import (
    DRAWS,
    Mismatch,
    Reference,
    is_gradient,
    jittered,
    jittered_copy,
    judge,
    require_usable,
)
from ...model.nested import map_tensors, tensors_in
from .cases import MANY, LayerCase, by_size
from .diagnosis import diagnose
from .pairs import Arguments, Pair
from .subject import Subject
from .verdict import Failed, Skipped, StockFailed, by_stock, failing_as


@dataclass(frozen=True)
class Observed:
    """The results of one call, and its inputs as the call left them."""

    results: Tensors
    given: Tensors = field(default_factory=dict)


class Trial:
    def __init__(self, pair: Pair, case: LayerCase) -> None:
        self.pair, self.case = pair, case
        self.setup = pair.setup
        self.setup.step(pair.describe(case))
        self.kernel = self._prepared(pair.kernel)
        arguments = pair.arguments(*case.size, case.padded)
        self.arguments: Arguments = map_tensors(self._activation, arguments)

    @cached_property
    def stock(self) -> nn.Module:
        return self._prepared(self.pair.stock)

    def _prepared(self, module: nn.Module) -> nn.Module:
        module = copy.deepcopy(module).to(self.case.dtype)
        return module.requires_grad_(False) if self.case.frozen == "weights" else module

    def _activation(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad:
            tensor = self.case.values(tensor.detach()).requires_grad_()
        return cast(tensor, self.case.dtype)

    def placed(self, arguments: Arguments | None = None) -> Arguments:
        """New copies of the arguments, laid out in memory as the case asks."""

        def place(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.requires_grad:
                return tensor.clone()
            tensor = self.case.layout(tensor.detach().clone())
            return tensor.requires_grad_(self.case.grad and self.case.frozen != "input")

        return map_tensors(place, arguments or self.arguments)

    def incoming(self, output: torch.Tensor, index: int = 0) -> torch.Tensor:
        noise = normal(output.shape, self.setup.options.seed + 7777 + index, output.device)
        return self.case.gradient(noise.to(self.case.dtype).to(output.dtype))

    def run(
        self, module: nn.Module, arguments: Arguments | None = None, *, call: Any = None
    ) -> Observed:
        """Forward, and backward if the case asks. `call` stands in for calling `module`."""
        with self.pair.running(module):
            return self._run(module, arguments, call)

    def _run(self, module: nn.Module, arguments: Arguments | None, call: Any) -> Observed:
        args, kwargs = self.placed(arguments)
        given = _numbered("input", tensors_in((args, kwargs)))
        module.zero_grad()
        with torch.set_grad_enabled(self.case.grad):
            if self.pair.overwrites:  # autograd lets no code write to a leaf
                args, kwargs = map_tensors(torch.clone, (args, kwargs))
            outputs = _numbered("output", tensors_in((call or module)(*args, **kwargs)))
        results = {name: output.detach() for name, output in outputs.items()}
        if not self.case.grad:
            return Observed(results, given)

        ends = {n: output for n, output in outputs.items() if output.requires_grad}
        if not ends:
            raise Failed(
                "The output has no gradient, though `has_backward` isn't False.",
                "the kernel is launched outside a torch.autograd.Function.",
            )
        incoming = [self.incoming(output, i) for i, output in enumerate(ends.values())]
        torch.autograd.backward(list(ends.values()), incoming)
        for name, tensor in given.items():
            if tensor.requires_grad:
                zeros = torch.zeros_like(tensor)
                results[f"gradient of the {name}"] = zeros if tensor.grad is None else tensor.grad
        by_name = gradients(module)
        if module is not self.kernel:
            by_name = self.pair.translate(by_name)
        results |= {f"gradient of {name}": tensor for name, tensor in by_name.items()}
        return Observed(results, given | _numbered("incoming gradient", incoming))

    def launch(self) -> None:
        self.run(self.kernel)

    def run_kernel(self, arguments: Arguments | None = None, *, call: Any = None) -> Observed:
        with poisoned_memory():
            return self.run(self.kernel, arguments, call=call)

    def run_stock(self) -> Observed:
        with by_stock():
            return self.run(self.stock)

    @cached_property
    def reference(self) -> Reference:
        return self._draw(0)

    def _moved(self, draw: int) -> Arguments:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return jittered(tensor, draw) if draw and tensor.requires_grad else tensor

        return map_tensors(moved, self.arguments)

    def _draw(self, number: int) -> Reference:
        stock, arguments = jittered_copy(self.stock, number), self._moved(number)
        wide = map_tensors(lambda tensor: cast(tensor, torch.float64), arguments)
        choices = choices_of(self.kernel, lambda: self.run(self.kernel))
        with by_stock():
            try:
                with following(stock, choices, self.case.dtype):
                    own = self.run(stock, arguments).results
            except Failed:
                raise StockFailed("The stock module has no gradient.") from None
            stock.zero_grad()
            stock.double()
            with following(stock, choices, self.case.dtype):
                exact = self.run(stock, wide, call=in_float64()(stock.__call__)).results
        return require_usable(Reference(own, exact))

    def verify(self, results: Tensors | None = None) -> float:
        """Judge `results`, or else a new run of the kernel. Returns the share of the bound used."""
        try:
            return self._judge(results)
        except Mismatch as mismatch:
            if not results and is_gradient(mismatch.name) and (share := self._beside_a_jump()):
                return share
            mismatch.cause = diagnose(mismatch, self.stock, lambda module: self.run(module).results)
            raise

    def _judge(self, results: Tensors | None = None) -> float:
        reference = self.reference
        return judge(results or self.run_kernel().results, self._draw, reference)

    def _beside_a_jump(self) -> float | None:
        """The share of the bound for inputs an ulp away, if only these very inputs fail.

        A slope can jump: xIELU's does within 1e-6 of zero. Where a rightly rounded sum lands on
        the other side from stock's, no bound holds. A fault fails nearby too, and a race doesn't
        fail twice.
        """
        with suppress(Mismatch):
            self._judge()
            return None
        shares = []
        for draw in (DRAWS, DRAWS + 1):
            nearby = copy.copy(self)
            nearby.arguments = self._moved(draw)
            del nearby.reference
            try:
                shares.append(nearby._judge())
            except (Mismatch, StockFailed):
                return None
        return max(shares)


def _numbered(word: str, tensors: Sequence[torch.Tensor]) -> Tensors:
    return {f"{word} {i + 1}" if i else word: tensor for i, tensor in enumerate(tensors)}


def in_16_bits(subject: Subject, dtype: torch.dtype) -> str:
    cases = by_size(subject, LayerCase(dtype=dtype), LayerCase(dtype=dtype, grad=True))
    if subject.capped:  # a tiled matmul may run only then
        wide = [pair for pair in subject.true_pairs if pair.by_row and not pair.brief]
        cases += [(pair, LayerCase(MANY, dtype)) for pair in wide]
    return try_all(subject, cases, "a sum in 16 bits, or a path that only these dtypes take.")


def try_all(
    subject: Subject,
    cases: Iterable[tuple[Pair, LayerCase]],
    cause: str,
    test: Callable[[Trial], float | None] = Trial.verify,
) -> str:
    """Run `test` on each case, and summarise. It stops at the first failure, so start small."""
    shares: list[float | None] = []
    widths, left_out, reason = set(), 0, "No layer claims to have a backward pass."
    with failing_as(cause, subject.package):
        for pair, case in cases:
            if case.grad and not pair.has_backward:
                continue
            try:
                shares.append(test(Trial(pair, case)))
            except StockFailed as error:
                left_out, reason = left_out + 1, str(error)
            else:
                widths.add((pair.width, f" ({pair.note})" if pair.note else ""))
    if not shares:
        raise Skipped(reason)
    detail = f"{len(shares)} cases at width {', '.join(f'{w}{note}' for w, note in sorted(widths))}"
    if measured := [share for share in shares if share is not None]:
        detail += f"; the worst error is {max(measured):.0%} of its bound"
    if left_out:
        return subject.proved(f"{detail}. Left out: {left_out} more. {reason}")
    return subject.proved(f"{detail}.")
