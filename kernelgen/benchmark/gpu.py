"""The GPU and its timers. Nothing else in this package touches CUDA's timers or graphs."""

import gc
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..core.errors import KernelgenError

Call = Callable[[], Any]


def find_gpu() -> "Gpu":
    if not torch.cuda.is_available():
        raise KernelgenError(
            "There is no GPU here that torch can use, so there is nothing to time.",
            "Run this on a machine with one. `kernelgen check` works without.",
        )
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise KernelgenError(
            "TRITON_INTERPRET is set, so Triton would run its interpreter in place of the GPU.",
            "Unset it.",
        )
    return Gpu()


@dataclass(frozen=True)
class Graph:
    replay: Call
    outputs: Sequence[Any]  # of each call; a replay writes them again


class Gpu:
    """The current CUDA device. Times are in seconds."""

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.cache_bytes: int = properties.L2_cache_size
        self._stream = torch.cuda.Stream()
        self._graphs: list[Any] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Warm up, capture and time inside this block.

        All three steps share one side stream: the default stream can't be captured, and autograd
        and cuBLAS remember the stream that they first ran on. No graph is freed inside, as that
        would invalidate a running capture, and can free the cuBLAS workspace of the other graphs.
        """
        collecting = gc.isenabled()
        gc.disable()
        self.wait()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            if collecting:
                gc.enable()
            self.wait()
            self._graphs.clear()

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def capture(self, calls: Sequence[Call], count: int) -> Graph:
        """A graph of `count` calls, taken in turn. Each keeps an output buffer of its own."""
        # A failed capture leaves the allocator and the random generator in capture mode. So try
        # the call first, and raise here if it synchronises with the host.
        with _waiting_forbidden():
            calls[0]()
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        outputs: list[Any] = [None] * len(calls)
        with torch.cuda.graph(graph, stream=self._stream):
            for index in range(count):
                outputs[index % len(calls)] = calls[index % len(calls)]()
        return Graph(graph.replay, outputs)

    def device_time(self, graph: Graph, replays: int) -> float:
        graph.replay()  # keeps the device busy while the timed ones are queued
        start = self.mark()
        for _ in range(replays):
            graph.replay()
        return self.between(start, self.mark())

    def wall_time(self, calls: Sequence[Call]) -> float:
        self.wait()
        start = time.perf_counter()
        for call in calls:
            call()
        self.wait()
        return time.perf_counter() - start

    def peak_bytes(self, call: Call) -> int:
        """The most memory that `call` holds at once, over what was held before it."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1e3


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(before)
