"""For `kernels benchmark`. `kernelgen bench` measures more, and needs no file."""

import torch
from kernels.benchmark import Benchmark


class RMSNormMLPBenchmark(Benchmark):
    def setup(self) -> None:
        self.x = torch.randn(4096, 6144, device=self.device)
        self.out = torch.empty(4096, 3072, device=self.device)

    def benchmark_activation(self) -> None:
        self.out = self.kernel.mlp.activate(self.x, "silu", gated=True)

    def verify_activation(self) -> torch.Tensor:
        return self.kernel.mlp.reference.activate(self.x, "silu", gated=True)
