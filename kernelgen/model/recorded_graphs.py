"""A stand-in for CUDA graphs on a CPU: a step's ATen calls and launches, done again in place.

Like a graph, it freezes whatever the step read in Python, and refuses a step that reads a tensor's
values. It says nothing of streams or speed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import util
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..compat import triton
from ..compat.torch import intercepting, waits_for_values, without_interception, written_by
from ..compat.transformers import deferring_stop_checks
from .nested import tensors_in

_READS_A_VALUE = "it reads a tensor's values on the host"


@contextmanager
def recorded_graphs(generation: ModuleType) -> Iterator[None]:
    """In the block, a package's `generation` takes its GPU's path on a CPU."""
    graphs = generation.graph.Graphs
    with (
        patch.multiple(graphs, current_stream=staticmethod(str), record=_record),
        deferring_stop_checks(),
    ):
        yield


def _record(_: Any, work: Callable[[], None], *, draws: bool) -> Callable[[], None]:
    recording, random_state = _Recording(), torch.get_rng_state()
    with ExitStack() as stack:
        stack.callback(recording.undo)
        stack.callback(torch.set_rng_state, random_state)
        stack.enter_context(patch.object(torch.cuda, "is_current_stream_capturing", lambda: True))
        stack.enter_context(patch.multiple(Tensor, tolist=_refuse))
        stack.enter_context(patch.object(torch.nn.functional, "one_hot", _one_hot))
        if util.find_spec("triton"):
            stack.enter_context(triton.intercepting_launches(recording.launch))
        with intercepting(recording.operate):
            work()
        if not (draws or torch.get_rng_state().equal(random_state)):
            raise RuntimeError("it draws random numbers")
    return recording.replay


def _refuse(tensor: Tensor) -> None:
    raise RuntimeError(_READS_A_VALUE)


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    """Only the CPU's version reads the indices, to check their range."""
    count = num_classes if num_classes > 0 else int(index.max()) + 1
    return (index[..., None] == torch.arange(count)).long()


class _Recording:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def operate(self, op: Any, args: Any, kwargs: Any) -> Any:
        if waits_for_values(op, args):
            raise RuntimeError(_READS_A_VALUE)
        written = tensors_in(written_by(op, args, kwargs))
        self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = op(*args, **kwargs)
        given = {t.untyped_storage().data_ptr() for t in tensors_in((args, kwargs))}
        new = [
            None if tensor.untyped_storage().data_ptr() in given else tensor.detach()
            for tensor in tensors_in(result)
        ]
        if written or any(tensor is not None for tensor in new):
            self.steps.append(partial(_again, op, args, kwargs, new))
        return result

    def launch(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        with without_interception():
            self.overwritten += [(t, t.clone()) for t in tensors_in(args) if t.is_contiguous()]
            self.steps.append(run)
            return run()

    def undo(self) -> None:
        """A capture does none of the work."""
        while self.overwritten:
            tensor, before = self.overwritten.pop()
            tensor.data.copy_(before)

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()


def _again(op: Any, args: Any, kwargs: Any, targets: list[Tensor | None]) -> None:
    for target, tensor in zip(targets, tensors_in(op(*args, **kwargs)), strict=True):
        if target is not None:
            target.copy_(tensor)
