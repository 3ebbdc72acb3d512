"""The private name of torch that a sharded run on the CPU needs."""

import torch


def use_cpu_as_accelerator() -> None:
    """Transformers shards over the accelerator that torch was built for, even if there is none."""
    torch._C._get_accelerator = lambda *_, **__: torch.device("cpu")
