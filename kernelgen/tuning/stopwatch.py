"""Timing a workload on the device, with none of the host's time in it."""

import statistics
import time
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..benchmark.gpu import Call, Gpu, find_gpu
from ..compat.gpus import keep_gpu_busy

REPLAYED_SECONDS = 0.002  # of each sample of a graph
CYCLES_A_SECOND = 3e9  # no GPU has more


def find_stopwatch() -> "Stopwatch":
    return Stopwatch(find_gpu())


class Stopwatch:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.device, self.cache_bytes = gpu, gpu.device, gpu.cache_bytes
        self.wait, self.release = gpu.wait, gpu.release
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16

    def in_a_graph(self, call: Call) -> float:
        with self.gpu.timing():
            graph = self.gpu.capture([call], 1)
            replays = min(16, 1 + int(REPLAYED_SECONDS / self.gpu.device_time(graph, 1)))
            return (
                statistics.median(self.gpu.device_time(graph, replays) for _ in range(3)) / replays
            )

    def eagerly(self, call: Call, first: nn.Module | None) -> float:
        """The GPU is held up until the host is well ahead. The clock starts at the module `first`.

        What comes before a model's layers may wait for the GPU, and so let it catch up.
        """
        marks: list[Any] = []
        times: list[float] = []
        lead = 0.0

        def begin(*_: Any) -> None:
            keep_gpu_busy(int(lead * CYCLES_A_SECOND))
            marks.append(self.gpu.mark())

        with ExitStack() as hooks:
            if first is not None:
                hooks.enter_context(first.register_forward_pre_hook(begin))
            for _ in range(4):  # the first loads the kernels, and the second measures the host
                marks.clear()
                start = time.perf_counter()
                if first is None:
                    begin()
                call()
                lead = lead or (time.perf_counter() - start) * bool(times)
                times.append(self.gpu.between(marks[0], self.gpu.mark()))
        return min(times[2:])
