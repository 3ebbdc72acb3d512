"""A layer that says `can_torch_compile` can be captured in a CUDA graph, and replays rightly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...model.nested import tensors_in
from ..harness.cases import MANY, ONE, SOME, LayerCase
from ..harness.layer_trial import Trial, try_all
from ..harness.subject import Subject
from ..harness.verdict import Skipped, by_stock

_CAUSE = "a wait for the GPU, such as .item(), or a launch that isn't on the current stream."


def run(subject: Subject) -> str:
    subject.require_gpu()
    pairs = [pair for pair in subject.true_pairs if pair.can_compile]
    if not pairs:
        raise Skipped("No layer sets can_torch_compile, so compiled models won't capture them.")
    cases = [
        (pair, LayerCase(size, torch.bfloat16)) for size in (ONE, SOME, MANY) for pair in pairs
    ]
    return try_all(subject, cases, _CAUSE, _replays)


@contextmanager
def _never_waiting() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _replays(trial: Trial) -> float:
    def captured(*args: Any, **kwargs: Any) -> Any:
        activations = [t for t in tensors_in((args, kwargs)) if t.is_floating_point()]
        values = [tensor.clone() for tensor in activations]
        trial.kernel(*args, **kwargs)  # compiles
        try:
            with _never_waiting():  # gives a plainer message than a failed capture
                trial.kernel(*args, **kwargs)
        except RuntimeError:
            with by_stock(), _never_waiting():  # leaves the case out if stock waits too
                trial.stock(*args, **kwargs)
            raise
        for tensor in activations:
            tensor.zero_()
        graph = torch.cuda.CUDAGraph()
        # The outer context puts the stream back, which a capture that fails leaves undone.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
            output = trial.kernel(*args, **kwargs)
        for tensor, value in zip(activations, values, strict=True):
            tensor.copy_(value)
        graph.replay()
        return [tensor.clone() for tensor in tensors_in(output)]

    trial.reference  # noqa: B018  (if the stock module can't do this, stop here)
    return trial.verify(trial.run_kernel(call=captured).results)
