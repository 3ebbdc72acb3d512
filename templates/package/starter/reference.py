"""The op in plain PyTorch. Tests compare the kernel with it, and it runs on a CPU."""

from torch import Tensor


def starter(x: Tensor) -> Tensor:
    return x.clone()
