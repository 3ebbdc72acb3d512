"""Run by torchrun: a step with the fused loss under each engine."""

import pickle
import sys
import warnings
from pathlib import Path

import torch
from loss_case import counting
from tiny_models import TOKENS
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from kernelgen.compat.distributed import use_cpu_as_accelerator


def wrapped(engine):
    """The model, and what to call."""
    if engine in ("fsdp", "tp"):
        model = case.with_kernels(distributed_config=DistributedConfig(**{f"{engine}_size": 2}))
        return model, model
    model = case.with_kernels()
    if engine == "ddp":  # as Trainer sets it, which makes DDP copy every output
        return model, DistributedDataParallel(model, find_unused_parameters=True)
    for layer in model.model.layers:  # and the head stays with the root
        fully_shard(layer)
    return model, fully_shard(model, reshard_after_forward=engine == "fsdp-root-resharded")


def step(engine):
    model, runner = wrapped(engine)
    tokens = TOKENS if engine == "tp" else TOKENS[rank : rank + 1]
    with counting(model) as calls:
        output = runner.train()(tokens, labels=tokens)
    unread = hasattr(output.logits, "cached") and not output.logits.cached.cache_info().currsize
    try:
        logits = output.logits.detach() * 1
    except RuntimeError as error:
        logits = str(error)
    output.loss.backward()
    gradients = {
        name: p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad
        for name, p in model.named_parameters()
    }
    return {"tokens": tokens, "fused": bool(calls) and unread, "logits": logits, "grads": gradients}


use_cpu_as_accelerator()
warnings.simplefilter("ignore")
root, engines = Path(sys.argv[1]), sys.argv[2:]
case = pickle.loads((root / "case.pickle").read_bytes())
distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.save({engine: step(engine) for engine in engines}, root / f"rank{rank}.pt")
distributed.destroy_process_group()
