"""One case of one pair: run the kernel, run the stock modules, and compare."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from .diagnosis import diagnose
from .models import gradients
from .pairs import Arguments, Pair
from .tensors import Tensors, cast, dtype_name, map_tensors, normal, poisoned_memory, tensors_in
from .tolerance import (
    Mismatch,
    Reference,
    in_float64,
    jittered,
    jittered_copy,
    judge,
    require_finite,
)
from .verdict import Failed, Skipped, StockFailed, by_stock, failing_as

if TYPE_CHECKING:
    from .subject import Subject

Change = Callable[[torch.Tensor], torch.Tensor]
Size = tuple[int, int]  # batch and tokens

# Kernels choose their path by the number of rows, so these straddle the usual thresholds.
ONE, FEW, SOME, MANY = (1, 1), (2, 3), (3, 7), (20, 31)
_ON_GPU = (ONE, FEW, (2, 8), (1, 17), (5, 13), MANY, (32, 32), (67, 63))


def _as_is(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


@dataclass(frozen=True)
class Case:
    size: Size = FEW
    dtype: torch.dtype = torch.float32
    grad: bool = False
    frozen: Literal["input", "weights", None] = None
    note: str = ""
    values: Change = _as_is  # of the activations
    layout: Change = _as_is  # of the activations in memory
    gradient: Change = _as_is  # of the gradient that comes in

    def __str__(self) -> str:
        mode = f"{self.frozen} frozen" if self.frozen else "with grad" if self.grad else "no_grad"
        words = [f"{self.size[0]}x{self.size[1]} tokens", dtype_name(self.dtype), mode, self.note]
        return ", ".join(filter(None, words))


@dataclass(frozen=True)
class Run:
    """What one call gave, and what it was given."""

    results: Tensors
    given: Tensors = field(default_factory=dict)


class Trial:
    def __init__(self, pair: Pair, case: Case) -> None:
        self.pair, self.case = pair, case
        self.subject = pair.models.subject
        self.subject.step(f"{pair.label}, {case}")
        self.stock, self.kernel = self._prepared(pair.stock), self._prepared(pair.kernel)
        self.arguments: Arguments = map_tensors(self._activation, pair.arguments(*case.size))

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
        noise = normal(output.shape, self.subject.options.seed + 7777 + index, output.device)
        return self.case.gradient(noise.to(self.case.dtype).to(output.dtype))

    def run(
        self, module: nn.Module, arguments: Arguments | None = None, *, call: Any = None
    ) -> Run:
        """Forward, and backward if the case asks. `call` stands in for calling `module`."""
        args, kwargs = self.placed(arguments)
        given = _numbered("input", tensors_in((args, kwargs)))
        module.zero_grad()
        with torch.set_grad_enabled(self.case.grad):
            outputs = _numbered("output", tensors_in((call or module)(*args, **kwargs)))
        results = {name: output.detach() for name, output in outputs.items()}
        if not self.case.grad:
            return Run(results, given)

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
        return Run(results, given | _numbered("incoming gradient", incoming))

    def run_kernel(self, arguments: Arguments | None = None, *, call: Any = None) -> Run:
        with poisoned_memory():
            return self.run(self.kernel, arguments, call=call)

    def run_stock(self) -> Run:
        with by_stock():
            return self.run(self.stock)

    @cached_property
    def reference(self) -> Reference:
        return self._draw(0)

    def _draw(self, number: int) -> Reference:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return jittered(tensor, number) if number and tensor.requires_grad else tensor

        stock, arguments = jittered_copy(self.stock, number), map_tensors(moved, self.arguments)
        wide = map_tensors(lambda tensor: cast(tensor, torch.float64), arguments)
        with by_stock():
            try:
                own = self.run(stock, arguments).results
            except Failed:
                raise StockFailed("The stock module has no gradient.") from None
            stock.zero_grad()
            stock.double()
            exact = self.run(stock, wide, call=in_float64()(stock.__call__)).results
        return require_finite(Reference(own, exact))

    def verify(self, results: Tensors | None = None) -> float:
        """Hold `results`, or else a new run of the kernel, to the bound."""
        reference = self.reference
        try:
            return judge(results or self.run_kernel().results, self._draw, reference)
        except Mismatch as mismatch:
            mismatch.cause = diagnose(self, mismatch)
            raise


def _numbered(word: str, tensors: Sequence[torch.Tensor]) -> Tensors:
    return {f"{word} {i + 1}" if i else word: tensor for i, tensor in enumerate(tensors)}


def by_size(subject: "Subject", *kinds: Case) -> list[tuple[Pair, Case]]:
    """Each kind of case from one token up, at the twin's widths and then at the model's."""
    small = (ONE, FEW, SOME, MANY) if subject.capped or not subject.gpu else _ON_GPU
    true = (ONE, SOME) if subject.capped else small
    return [
        (pair, case if case.dtype != torch.float32 and not case.grad else _affordable(pair, case))
        for pairs, sizes in ((subject.pairs, small), (subject.true_pairs, true))
        for size in sizes
        for pair in pairs
        for case in (replace(kind, size=size) for kind in kinds)
    ]


def main_paths(subject: "Subject") -> list[tuple[Pair, Case]]:
    """One case for each way through a layer: decoding, a few rows, a prefill and training."""
    half = torch.bfloat16 if subject.gpu else torch.float16
    cases = [Case(ONE), Case(FEW, half), Case(FEW, grad=True), Case(MANY, half)]
    pairs = subject.true_pairs if subject.gpu else []
    return [(pair, _affordable(pair, case)) for case in cases for pair in subject.pairs + pairs]


def _affordable(pair: Pair, case: Case) -> Case:
    """Attention takes the interpreter seconds for MANY rows, so it gets them in one case only."""
    too_slow = pair.models.subject.capped and not pair.by_row and case.size == MANY
    return replace(case, size=(3, 23)) if too_slow else case


def in_16_bits(subject: "Subject", dtype: torch.dtype) -> str:
    cases = by_size(subject, Case(dtype=dtype), Case(dtype=dtype, grad=True))
    if subject.capped:  # a tiled matmul may wait for both many rows and a real width
        cases += [(pair, Case(MANY, dtype)) for pair in subject.true_pairs if pair.by_row]
    return try_all(subject, cases, "a sum in 16 bits, or a path that only these dtypes take.")


def one_for_each_layer(pairs: Sequence[Pair]) -> list[Pair]:
    return list({pair.site.use: pair for pair in reversed(pairs)}.values())


def try_all(
    subject: "Subject",
    cases: Iterable[tuple[Pair, Case]],
    cause: str,
    test: Callable[[Trial], float | None] = Trial.verify,
) -> str:
    """Put each case to `test`, and sum them up. The first to fail ends it, so start small."""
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
