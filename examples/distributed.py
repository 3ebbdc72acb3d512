"""Train with a package's kernels on several processes, and save a stock checkpoint.

kernelgen optimize Qwen/Qwen3-0.6B --out qwen
torchrun --nproc-per-node 2 examples/distributed.py Qwen/Qwen3-0.6B qwen --engine tp
"""

import argparse
import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import kernelgen


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Hub id or a checkpoint's folder")
    parser.add_argument("kernel", help="a kernelgen project")
    parser.add_argument("--engine", choices=["ddp", "fsdp", "tp"], default="fsdp")
    parser.add_argument("--out", default="trained")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    args = parser.parse_args(argv)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    if args.engine == "ddp":
        placement = {"device_map": device()}
    else:
        placement = {"distributed_config": DistributedConfig(**{f"{args.engine}_size": ranks})}
    model = kernelgen.from_pretrained(args.model, args.kernel, dtype=torch.float32, **placement)
    runner = DistributedDataParallel(model.train()) if args.engine == "ddp" else model.train()
    # Under tensor parallelism only some parameters are sharded, and `foreach` can't mix the two.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=False)

    # Random tokens stand in for your data. Tensor parallel ranks work on the same batch.
    torch.manual_seed(0 if args.engine == "tp" else rank)
    tokens = torch.randint(model.config.vocab_size, (2, args.length)).to(device())
    for step in range(args.steps):
        loss = runner(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    model.save_pretrained(args.out)  # every rank calls it, and the first one writes


def device() -> torch.device:
    return torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main()
    distributed.destroy_process_group()
