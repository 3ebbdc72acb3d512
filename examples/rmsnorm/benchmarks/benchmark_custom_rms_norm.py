"""For `kernels benchmark`. `kernelgen bench` measures more, and needs no file."""

import torch
from kernels.benchmark import Benchmark


class CustomRMSNormBenchmark(Benchmark):
    def setup(self) -> None:
        self.x = torch.randn(4096, 1024, device=self.device)
        self.weight = torch.randn_like(self.x[0])
        self.out = torch.empty_like(self.x)

    def benchmark_forward(self) -> None:
        self.out = self.kernel.rms_norm.rms_norm(self.x, self.weight, 1e-06, cast_first=True)

    def verify_forward(self) -> torch.Tensor:
        return self.kernel.rms_norm.reference.rms_norm(self.x, self.weight, 1e-06, cast_first=True)
