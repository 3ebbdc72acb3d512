"""A layer's roofline: the least work that it has to do, and baselines that do only that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from .gpu import Call
from .race import Entrant

MOST_MEMORY_BOUND_ROWS = 256  # above about this many, matmuls are compute-bound

Matrices = tuple[tuple[int, int], ...]  # (outputs, inputs) of each


@dataclass(frozen=True)
class Work:
    rows: int
    bytes: int  # of a forward pass: its input and weights read, and its output written
    matrices: Matrices
    backward: bool
    dense: bool  # every weight serves every row, unlike those of experts

    @property
    def compute_bound(self) -> bool:
        return bool(self.matrices) and self.rows > MOST_MEMORY_BOUND_ROWS

    @property
    def passes(self) -> float:
        """The work as a multiple of the forward pass's.

        With no matrices, forward moves two rows of memory and backward three more. With matrices,
        backward does two matmuls for each of forward's.
        """
        if not self.backward:
            return 1.0
        return 3.0 if self.matrices else 2.5

    def rated(self) -> tuple[float, str]:
        if not self.dense:
            return 0.0, ""
        if self.compute_bound:
            return self.passes * 2 * self.rows * _numbers(self.matrices) / 1e12, "TFLOP/s"
        return self.passes * self.bytes / 1e9, "GB/s"


def work_of(
    modules: Sequence[nn.Module], x: Tensor, others: Sequence[Tensor], backward: bool
) -> Work:
    """`others` are the outputs, and any other inputs that count."""
    weights = [weight for module in modules for weight in module.parameters()]
    numbers = sum(tensor.numel() for tensor in (x, *others, *weights))
    matrices = _matrices(modules)
    dense = len(matrices) == sum(weight.ndim > 1 for weight in weights)
    return Work(x.numel() // x.shape[-1], numbers * x.element_size(), matrices, backward, dense)


def limits_of(
    work: Work, layouts: Sequence[Sequence[nn.Module]], x: Tensor, sets: int
) -> list[Entrant]:
    """The baselines of the roofline. Where several have one name, the fastest is reported."""
    if not work.dense:
        return []
    generator = torch.Generator(x.device).manual_seed(2)

    def random(*shape: int, std: float = 1.0) -> Tensor:
        return x.new_empty(shape).normal_(std=std, generator=generator)

    def copies(copy: Callable[[Tensor], Tensor]) -> list[Call]:
        numbers = work.bytes // (2 * x.element_size())  # half are read, and half written
        return [partial(copy, random(numbers)) for _ in range(sets)]

    def products(matrices: Matrices) -> list[Call]:
        def operands() -> list[tuple[Tensor, Tensor]]:
            rows = {inputs: random(work.rows, inputs) for _, inputs in matrices}
            return [(rows[size[1]], random(*size, std=size[1] ** -0.5)) for size in matrices]

        return [partial(_multiply, operands()) for _ in range(sets)]

    if work.compute_bound:
        name = "3x bare matmuls" if work.backward else "bare matmuls"
        # A Layout may merge matrices. Skip one that keeps some outside nn.Linear: it would do less.
        total = _numbers(work.matrices)
        ways = [way for way in dict.fromkeys(map(_matrices, layouts)) if _numbers(way) == total]
        makers = [partial(products, way) for way in ways]
    else:
        if work.matrices:
            name = "3 passes over weights" if work.backward else "weights read once"
        else:
            name = "5 passes at copy speed" if work.backward else "copy"
        makers = [partial(copies, torch.clone), partial(copies, torch.neg)]
    return [Entrant(name, "limit", make, scale=work.passes) for make in makers]


def _multiply(operands: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [functional.linear(rows, matrix) for rows, matrix in operands]


def _numbers(matrices: Matrices) -> int:
    return sum(outputs * inputs for outputs, inputs in matrices)


def _matrices(modules: Sequence[nn.Module]) -> Matrices:
    return tuple(
        (layer.nf, layer.nx) if isinstance(layer, Conv1D) else tuple(layer.weight.shape)
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Linear | Conv1D)
    )
