"""The op in plain PyTorch: what the kernel must equal, and what runs on a CPU."""

from torch import Tensor


def starter(x: Tensor) -> Tensor:
    return x.clone()
