"""Comparing a model with kernels, sharded over two processes, with the unsharded stock model."""

import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...compare.tensors import Tensors
from ...compare.whole_model import (
    OUTPUT,
    Action,
    compare,
    gradients_in,
    named,
    prefill,
    with_gradients,
)
from ...compat import transformers as internals
from ...core.processes import ChildFailed, call_in_child
from . import ranks
from .subject import Subject
from .training import has_backward, require_stock_checkpoint
from .verdict import Failed, Skipped, StockFailed, failing_as, summary


def check_sharded(subject: Subject, size: str, cause: str) -> str:
    """`size` is the field of `DistributedConfig` that gets the number of ranks."""
    if not torch.distributed.is_available():
        raise Skipped("This build of torch has no torch.distributed.")
    models = subject.models
    models.kernel  # noqa: B018  (if loading fails, fail here, with a better message)
    inputs, backward = models.inputs(2, 5), has_backward(subject)
    runs = [
        ranks.ShardedRun(
            subject.source.model_class,
            models.checkpoint,
            package,
            {size: ranks.RANKS},
            {name: tensor.cpu() for name, tensor in inputs.items()},
            backward,
            Path(tempfile.mkdtemp(dir=subject.scratch)),
        )
        for package in (None, subject.loadable)
    ]
    subject.step(f"{size}={ranks.RANKS}, 2x5 tokens, float32, on the CPU")
    stock, kernel = _launch(runs)
    if isinstance(stock, str):
        raise StockFailed(f"The stock model can't do this ({_last_line(stock)}).")
    if isinstance(kernel, str):
        raise Failed(f"It raised {_last_line(kernel)}", cause)

    on_cpu = models.load_stock(device_map="cpu")

    def as_saved(results: Tensors) -> Tensors:
        return named(results[OUTPUT], internals.as_saved(on_cpu, gradients_in(results)))

    with failing_as(cause, subject.package):
        shares = [compare(kernel.inference, on_cpu, runs[1].inputs, _or_recorded(prefill))]
        if backward:
            action = _or_recorded(with_gradients)
            shares.append(compare(kernel.training, on_cpu, runs[1].inputs, action, as_saved))
    require_stock_checkpoint(subject, runs[1].folder, cause)
    ran = "" if kernel.launches else " No Triton kernel ran there, only PyTorch code."
    what = "The output, the gradients" if backward else "The output"
    return (
        f"{summary(f'{what} and the saved checkpoint match', *shares)} A rank holds "
        f"{kernel.share:.0%} of the weights, and {stock.share:.0%} with the stock model.{ran}"
    )


def _or_recorded(action: Action) -> Callable[..., Tensors]:
    """`action`, except that the ranks' recorded results are passed through as they are."""
    return lambda model, *rest: model if isinstance(model, dict) else action(model, *rest)


def _launch(runs: list[ranks.ShardedRun]) -> list[Any]:
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
    }
    try:
        return call_in_child(ranks.run_all, runs, environment=environment)
    except ChildFailed as failure:
        raise Skipped(f"The ranks can't start ({_last_line(failure.output)}).") from None


def _last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2][:300]
