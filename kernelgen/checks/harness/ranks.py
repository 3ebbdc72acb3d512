"""The processes of a sharded run: two ranks on the CPU, which talk through gloo on loopback.

This runs as a program of its own, so that it can fork the ranks after one round of imports.
"""

import os
import pickle
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed, multiprocessing
from transformers.distributed import DistributedConfig

from ... import internals
from ...package import Package
from ...patching import load_with_kernels
from . import machine
from .interpreter import Interpreter
from .tensors import Tensors
from .training import gradients_in, named, with_gradients
from .whole import OUTPUT, prefill

RANKS = 2
_PATIENCE = timedelta(minutes=2)  # a rank that waits longer for the other gives up


@dataclass(frozen=True)
class Run:
    model_class: Any
    checkpoint: Path
    package: Package | None  # None for the stock model
    sizes: dict[str, int]  # for `DistributedConfig`
    inputs: Tensors
    backward: bool
    folder: Path  # gets `outcome.pickle`, and the checkpoint that the ranks save


@dataclass(frozen=True)
class Outcome:
    inference: Tensors
    training: Tensors  # gradients are whole, and named as in a checkpoint
    share: float  # of the weights, on the first rank
    launches: int


def _rank(rank: int, run: Run) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    # Transformers shards over the accelerator that torch was built for, present or not.
    torch._C._get_accelerator = lambda *_, **__: torch.device("cpu")
    store = distributed.FileStore(str(run.folder / "store"), RANKS)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=_PATIENCE
    )
    interpreter = Interpreter()
    with interpreter.installed() if machine.interprets() else nullcontext():
        model = _load(run)
        weights = list(model.parameters())
        share = sum(_local(w).numel() for w in weights) / sum(w.numel() for w in weights)
        training = {}
        if run.backward:
            results = with_gradients(model, run.inputs, nullcontext())
            whole = {name: _whole(tensor) for name, tensor in gradients_in(results).items()}
            training = named(_whole(results[OUTPUT]), internals.as_saved(model, whole))
        inference = {OUTPUT: _whole(prefill(model, run.inputs, nullcontext())[OUTPUT])}
    model.save_pretrained(run.folder)
    if rank == 0:
        _write(run, Outcome(inference, training, share, len(interpreter.launches)))
    distributed.destroy_process_group()


def _load(run: Run) -> Any:
    options = {
        "dtype": torch.float32,
        "experts_implementation": "eager",
        "distributed_config": DistributedConfig(**run.sizes),
    }
    if run.package is None:
        return run.model_class.from_pretrained(run.checkpoint, use_kernels=False, **options)
    return load_with_kernels(run.model_class, run.checkpoint, run.package, **options)


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _whole(tensor: Any) -> torch.Tensor:
    return (tensor.full_tensor() if hasattr(tensor, "placements") else tensor).detach().clone()


def _write(run: Run, outcome: Outcome | str) -> None:
    (run.folder / "outcome.pickle").write_bytes(pickle.dumps(outcome))


def main() -> None:
    """Do each run that arrives on stdin. The outcome of one that fails is its traceback."""
    method = "fork" if sys.platform == "linux" else "spawn"
    for run in pickle.load(sys.stdin.buffer):
        try:
            multiprocessing.start_processes(_rank, (run,), RANKS, start_method=method)
        except (
            multiprocessing.ProcessRaisedException,
            multiprocessing.ProcessExitedException,
        ) as error:
            _write(run, str(error))


if __name__ == "__main__":
    from . import ranks  # so that what is pickled has this module's real name

    ranks.main()
