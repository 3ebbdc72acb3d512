"""Holding a model with kernels, sharded over two processes, to the stock model in one."""

import pickle
import socket
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import internals
from ..supervisor import python_command
from . import ranks
from .subject import Subject
from .tensors import Tensors
from .training import gradients_in, has_backward, named, require_stock_checkpoint, with_gradients
from .verdict import Failed, Skipped, StockFailed, failing_as
from .whole import OUTPUT, Action, compare, prefill, summary


def check_sharded(subject: Subject, size: str, cause: str) -> str:
    """`size` is the field of `DistributedConfig` that gets the number of ranks."""
    if not torch.distributed.is_available():
        raise Skipped("This build of torch has no torch.distributed.")
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    inputs, backward = models.inputs(2, 5), has_backward(subject)
    runs = [
        ranks.Run(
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
    """The ranks' results stand where `compare` expects the model with kernels."""
    return lambda model, *rest: model if isinstance(model, dict) else action(model, *rest)


def _launch(runs: list[ranks.Run]) -> list[Any]:
    command, environment = python_command(ranks.__name__)
    environment |= {
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": next(n for _, n in socket.if_nameindex() if n.startswith("lo")),
    }
    done = subprocess.run(command, input=pickle.dumps(runs), env=environment, capture_output=True)
    if done.returncode:
        raise Skipped(f"The ranks can't start ({_last_line(done.stderr.decode())}).")
    return [pickle.loads((run.folder / "outcome.pickle").read_bytes()) for run in runs]


def _last_line(traceback: str) -> str:
    return traceback.strip().rpartition("\n")[2][:300]
