"""Holding a whole model with kernels to the stock model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ...model import main_output
from .pairs import without_cache
from .tensors import Tensors, cast, poisoned_memory
from .tolerance import (
    Reference,
    distance,
    in_float64,
    jittered_copy,
    judge,
    largest,
    require_finite,
)
from .verdict import StockFailed, by_stock

OUTPUT = "model's output"
SEE_THE_LAYER = "the kernel's maths, or how its weights are mapped. `forward` narrows it down."

# Runs a model on inputs, with its forward pass inside the context, and names the results.
Action = Callable[[Any, Tensors, AbstractContextManager[None]], Tensors]


@torch.no_grad()
def prefill(model: Any, inputs: Tensors, precision: AbstractContextManager[None]) -> Tensors:
    with precision:
        return {OUTPUT: main_output(model(**inputs, **without_cache(model)))}


def compare(
    kernel: Any,
    stock: Any,
    inputs: Tensors,
    action: Action = prefill,
    rename: Callable[[Tensors], Tensors] = dict,
) -> float:
    """The worst error as a share of its bound. `rename` gives stock results the kernel's names."""

    def draw(number: int) -> Reference:
        model = jittered_copy(stock, number)
        wide = {name: cast(tensor, torch.float64) for name, tensor in inputs.items()}
        with by_stock():
            own = rename(action(model, inputs, nullcontext()))
            model.zero_grad()
            exact = rename(action(model.double(), wide, in_float64()))
        require_finite(reference := Reference(own, exact))
        output = next(iter(own))
        if distance(own[output], exact[output]) > 0.01 * largest(exact[output]):
            raise StockFailed("The stock model's own float32 and float64 results disagree.")
        return reference

    first = draw(0)
    with poisoned_memory():
        got = action(kernel, inputs, nullcontext())
    return judge(got, draw, first)


def summary(what: str, *shares: float) -> str:
    return f"{what}; the worst error is {max(shares):.0%} of its bound."
