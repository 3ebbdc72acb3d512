"""The processes of a sharded run: two ranks on the CPU, which talk through gloo on loopback.

`run_all` runs in a child process, which imports everything once and then forks the ranks.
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

from ...compare.interpreter import Interpreter
from ...compare.tensors import Tensors
from ...compare.whole_model import OUTPUT, gradients_in, named, prefill, with_gradients
from ...compat import transformers as internals
from ...compat.distributed import use_cpu_as_accelerator
from ...loading.package import Package
from ...loading.patching import load_with_kernels
from . import machine

RANKS = 2
_TIMEOUT = timedelta(minutes=2)  # the longest that one rank waits for the other


@dataclass(frozen=True)
class ShardedRun:
    model_class: Any
    checkpoint: Path
    package: Package | None  # None for the stock model
    sizes: dict[str, int]  # for `DistributedConfig`
    inputs: Tensors
    backward: bool
    folder: Path  # gets `outcome.pickle`, and the checkpoint that the ranks save


@dataclass(frozen=True)
class ShardedOutcome:
    inference: Tensors
    training: Tensors  # gradients are gathered from the ranks, and named as in a checkpoint
    share: float  # the fraction of the weights that the first rank holds
    launches: int


def _rank(rank: int, run: ShardedRun) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(1)
    use_cpu_as_accelerator()
    store = distributed.FileStore(str(run.folder / "store"), RANKS)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=_TIMEOUT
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
        outcome = ShardedOutcome(inference, training, share, len(interpreter.launches))
        (run.folder / "outcome.pickle").write_bytes(pickle.dumps(outcome))
    distributed.destroy_process_group()


def _load(run: ShardedRun) -> Any:
    options = {
        "dtype": torch.float32,
        "experts_implementation": "eager",
        "distributed_config": DistributedConfig(**run.sizes),
    }
    if run.package is None:
        return run.model_class.from_pretrained(run.checkpoint, use_kernels=False, **options)
    model = load_with_kernels(run.model_class, run.checkpoint, run.package, **options)
    internals.let_kernels_take_experts(model)
    return model


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _whole(tensor: Any) -> torch.Tensor:
    return (tensor.full_tensor() if hasattr(tensor, "placements") else tensor).detach().clone()


def run_all(runs: list[ShardedRun]) -> list[ShardedOutcome | str]:
    """The outcome of each run, or its traceback if it fails."""
    return [_run(run) for run in runs]


def _run(run: ShardedRun) -> ShardedOutcome | str:
    method = "fork" if sys.platform == "linux" else "spawn"
    try:
        multiprocessing.start_processes(_rank, (run,), RANKS, start_method=method)
    except (
        multiprocessing.ProcessRaisedException,
        multiprocessing.ProcessExitedException,
    ) as error:
        return str(error)
    return pickle.loads((run.folder / "outcome.pickle").read_bytes())
