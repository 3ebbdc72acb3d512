"""Capturing a CUDA graph in the middle of a program, which may have other threads."""

import functools
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Callable, Optional

import torch

# Held during a capture, and by whatever draws random numbers beside one: see `_spare_generator`.
CAPTURING = threading.RLock()


class Uncapturable(Exception):
    """Why a call, or the rest of one, has to run eagerly."""


class Graphs:
    """Those that replay on one stream. They take turns, so they share a pool for temporaries."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.latest: Optional[torch.cuda.CUDAGraph] = None  # which keeps the pool alive
        self.nbytes = 0

    @staticmethod
    def current_stream(device: torch.device) -> Any:
        if device.type != "cuda":
            raise Uncapturable("the model isn't on a GPU")
        if torch.cuda.is_current_stream_capturing():
            raise Uncapturable("another capture is under way")
        return torch.cuda.current_stream(device)

    def capture(self, work: Callable[[], None], *, draws: bool) -> Callable[[], None]:
        """A function that replays `work`, which isn't done now. It may draw only if `draws`."""
        with CAPTURING, _undisturbed():
            return self.record(work, draws=draws)

    def record(self, work: Callable[[], None], *, draws: bool) -> Callable[[], None]:
        """`torch.cuda.graph` would wait for the device, and empty the allocator's cache."""
        graph, device = torch.cuda.CUDAGraph(), self.stream.device
        with torch.cuda.stream(_capturing_stream(self.stream)):
            torch.cuda.current_blas_handle()  # so that its workspace isn't made in the pool
            pool = self.latest.pool() if self.latest else torch.cuda.graph_pool_handle()
            before = torch.cuda.memory_reserved(device)
            with _spare_generator(device, wanted=not draws):
                _begin(graph, pool)
            try:
                try:
                    work()
                finally:
                    graph.capture_end()
            except BaseException:
                self.latest, self.nbytes = None, 0
                _recover(device, pool)
                raise
            self.latest = graph
            self.nbytes += max(0, torch.cuda.memory_reserved(device) - before)
        return graph.replay


@functools.cache
def _capturing_stream(stream: Any) -> Any:
    """One for each stream that replays, since cuBLAS has a workspace for each."""
    return torch.cuda.Stream(stream.device, priority=-1)


def _begin(graph: Any, pool: Any = None) -> None:
    with torch.inference_mode(False):  # a replay writes to the generator's tensors, in any mode
        graph.capture_begin(pool, capture_error_mode="thread_local")


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Collecting an old graph would spoil the capture. Autocast's copies of weights go stale."""
    collects = gc.isenabled()
    gc.disable()
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        if collects:
            gc.enable()


@contextmanager
def _spare_generator(device: torch.device, *, wanted: bool) -> Iterator[None]:
    """Before Torch 2.13, no thread may draw from the generator that a capture has begun with."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    if wanted:
        spare = torch.Generator(device)
        spare.seed()
        generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


def _recover(device: torch.device, pool: Any) -> None:
    """After a failure, Torch's allocator and its generator may still think that it is capturing."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    graph, anything = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    _begin(graph)
    anything.zero_()
    graph.capture_end()
