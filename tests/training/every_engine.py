"""Run by torchrun: the cases and the example under each engine, and then an adapter."""

import pickle
import runpy
import sys
from pathlib import Path

import peft
import torch
from tiny_models import EXAMPLES, TOKENS, launches, logits
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from kernelgen.compat import transformers as internals
from kernelgen.compat.distributed import use_cpu_as_accelerator
from kernelgen.core.errors import Refused


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(case, engine, folder):
    sharded = (
        {}
        if engine == "ddp"
        else {"distributed_config": DistributedConfig(**{f"{engine}_size": 2})}
    )
    model = case.with_kernels(**sharded).train()
    held = {
        name: (p.to_local() if isinstance(p, DTensor) else p).numel() / p.numel()
        for name, p in model.named_parameters()
    }
    runner = torch.nn.parallel.DistributedDataParallel(model) if engine == "ddp" else model
    tokens = TOKENS if engine == "tp" else TOKENS[rank : rank + 1]
    output = runner(tokens, labels=tokens)
    output.loss.backward()
    gradients = {name: whole(p.grad) for name, p in model.named_parameters()}
    model.save_pretrained(folder)
    found = {
        "tokens": tokens,
        "logits": output.logits.detach(),
        "gradients": internals.as_saved(model, gradients),
        "held": held,
        "plan": model.tp_plan,
    }
    if engine == "tp":
        found["generated"] = model.eval().generate(TOKENS[:1], max_new_tokens=2, do_sample=False)
    torch.save(found, folder / f"rank{rank}.pt")


use_cpu_as_accelerator()
root = Path(sys.argv[1])
distributed.init_process_group("gloo")
rank = distributed.get_rank()
example = runpy.run_path(EXAMPLES / "distributed.py")["main"]
runs = pickle.loads((root / "runs.pickle").read_bytes())
for (name, engine), case in runs.items():
    step(case, engine, root / name / engine)
    if name == "fused":
        options = ["--engine", engine, "--steps=1", "--length=3", f"--out={root}/example/{engine}"]
        example([str(case.checkpoint), str(case.project), *options])

torch.manual_seed(0)
config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
adapted = peft.get_peft_model(runs["kept", "tp"].stock(), config)
adapted.save_pretrained(root / f"adapter{rank}", save_embedding_layers=False)
options = {"adapter": root / f"adapter{rank}", "distributed_config": DistributedConfig(tp_size=2)}
found = {name: logits(runs[name, "tp"].from_pretrained(**options)) for name in ("kept", "layer")}
found["expected"] = logits(adapted)
try:
    runs["fused", "tp"].from_pretrained(**options)
except Refused as refusal:
    found["fused"] = str(refusal)
torch.save(found, root / f"lora{rank}.pt")

for engine in ("ddp", "fsdp"):
    model = runs["layer", "fsdp"].from_pretrained(adapter=root / f"adapter{rank}").train()
    model.set_requires_grad("default")
    if engine == "fsdp":
        for module in (*model.get_decoder().layers, model):
            fully_shard(module)
    runner = torch.nn.parallel.DistributedDataParallel(model) if engine == "ddp" else model
    with launches() as names:
        runner(TOKENS[rank : rank + 1], labels=TOKENS[rank : rank + 1]).loss.backward()
    trained = model.get_base_model().named_parameters()
    gradients = {name: whole(p.grad) for name, p in trained if p.requires_grad}
    torch.save((gradients, names), root / f"lora-{engine}{rank}.pt")
distributed.destroy_process_group()
