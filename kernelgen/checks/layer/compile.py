"""A layer that says `can_torch_compile` compiles as one graph, and gives the eager values."""

from typing import Any

import torch
from torch import nn

from ...compat.transformers import use_traceable_experts
from ...core.errors import one_line
from ..harness.cases import ONE, LayerCase, one_for_each_layer
from ..harness.layer_trial import Trial, try_all
from ..harness.subject import Subject
from ..harness.verdict import Skipped, StockFailed

_CAUSE = (
    "a graph break, or an op with no fake or a wrong one. Wrap the launch in "
    "torch.library.custom_op, or set can_torch_compile = False."
)
_VIEW = "view size is not compatible"


def run(subject: Subject) -> str:
    pairs = [pair for pair in one_for_each_layer(subject.pairs) if pair.can_compile]
    if not pairs:
        raise Skipped("No layer sets can_torch_compile, so compiled models won't use them.")
    backend = "aot_eager" if subject.capped else "inductor"
    half = torch.bfloat16 if subject.gpu else torch.float32
    # The second length makes the graph dynamic.
    kinds = [(ONE, half, False), ((2, 3), torch.float32, True), ((2, 5), torch.float32, True)]
    cases = [
        (pair, LayerCase(size, dtype, grad and pair.has_backward, note=backend))
        for pair in pairs
        for size, dtype, grad in kinds
    ]

    def compiles(trial: Trial) -> float:
        trial.reference  # noqa: B018  (if the stock module can't do this, stop here)
        if trial.case.size == ONE:
            torch.compiler.reset()
        use_traceable_experts(trial.kernel)
        try:
            results = trial.run_kernel(call=_compiled(trial.kernel, backend)).results
        except Exception as error:
            _skip_if_untestable(trial, error, backend)
            raise
        return trial.verify(results)

    try:
        return f"With {backend}: {try_all(subject, cases, _CAUSE, compiles)}"
    finally:
        torch.compiler.reset()


def _compiled(module: nn.Module, backend: str) -> Any:
    return torch.compile(module.forward, fullgraph=True, backend=backend)


def _skip_if_untestable(trial: Trial, error: Exception, backend: str) -> None:
    if not trial.setup.gpu and "triton/runtime" in str(error).replace("\\", "/"):
        raise Skipped("It needs a GPU: a launch under Triton's interpreter can't be traced.")
    if backend == "aot_eager" and _VIEW in str(error) and _stock_cant_view(trial):
        raise StockFailed("aot_eager fails for the stock module too. --full uses Inductor.")
    # It is no excuse that the stock module doesn't compile: the flag is the package's own claim.
    try:
        torch.compile(torch.exp, backend=backend)(torch.ones(2, device=trial.setup.device))
    except Exception as own:
        raise Skipped(f"torch.compile doesn't work on this machine ({one_line(own)}).") from own


def _stock_cant_view(trial: Trial) -> bool:
    """aot_eager doesn't restore the strides that it traced, which breaks Mamba 2's backward."""
    try:
        call = torch.compile(trial.stock.forward, dynamic=True, backend="aot_eager")
        trial.run(trial.stock, call=call)
    except Exception as error:
        return _VIEW in str(error)
    return False
