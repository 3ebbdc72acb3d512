"""A layer that says `can_torch_compile` compiles as one graph, and gives the eager values."""

from typing import Any

import torch
from torch import nn

from ...errors import one_line
from ..harness.subject import Subject
from ..harness.trial import ONE, Case, Trial, one_for_each_layer, try_all
from ..harness.verdict import Skipped, StockFailed

_CAUSE = (
    "a graph break, or an op with no fake or a wrong one. Wrap the launch in "
    "torch.library.custom_op, or set can_torch_compile = False."
)


def run(subject: Subject) -> str:
    pairs = [pair for pair in one_for_each_layer(subject.pairs) if pair.can_compile]
    if not pairs:
        raise Skipped("No layer sets can_torch_compile, so compiled models won't use them.")
    backend = "aot_eager" if subject.capped else "inductor"
    half = torch.bfloat16 if subject.gpu else torch.float32
    # The second length makes the graph dynamic.
    kinds = [(ONE, half, False), ((2, 3), torch.float32, True), ((2, 5), torch.float32, True)]
    cases = [
        (pair, Case(size, dtype, grad and pair.has_backward, note=backend))
        for pair in pairs
        for size, dtype, grad in kinds
    ]

    def compiles(trial: Trial) -> float:
        trial.reference  # noqa: B018  (if the stock module can't do this, stop here)
        if trial.case.size == ONE:
            torch.compiler.reset()
        try:
            results = trial.run_kernel(call=_compiled(trial.kernel, backend)).results
        except Exception as error:
            _excuse(trial, error, backend)
            raise
        return trial.verify(results)

    try:
        return f"With {backend}: {try_all(subject, cases, _CAUSE, compiles)}"
    finally:
        torch.compiler.reset()


def _compiled(module: nn.Module, backend: str) -> Any:
    return torch.compile(module.forward, fullgraph=True, backend=backend)


def _excuse(trial: Trial, error: Exception, backend: str) -> None:
    if not trial.subject.gpu and "triton/runtime" in str(error).replace("\\", "/"):
        raise Skipped("It needs a GPU: a launch under Triton's interpreter can't be traced.")
    try:
        trial.run(trial.stock, call=_compiled(trial.stock, backend))
    except Exception as own:
        raise StockFailed(f"The stock module doesn't compile either ({one_line(own)}).") from own
