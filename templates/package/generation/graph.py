"""Capturing a CUDA graph in the middle of a program, which may have other threads."""

import functools
import gc
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Callable, Optional

import torch

# Held during a capture, and by whatever draws random numbers beside one: see `_spare_generator`.
CAPTURING = threading.RLock()
_pinning: dict[Any, Any] = {}  # by stream: see `_pinned_workspaces`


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
        device = self.stream.device
        with torch.cuda.device(device):
            torch.cuda.current_blas_handle()  # which can't be made during a capture
        with torch.cuda.stream(_capturing_stream(self.stream)), _pinned_workspaces(self.stream):
            before = torch.cuda.memory_reserved(device)
            self.latest = _captured(work, device, self.latest, draws=draws)
            self.nbytes += max(0, torch.cuda.memory_reserved(device) - before)
        return self.latest.replay


@functools.cache
def _capturing_stream(stream: Any) -> Any:
    """One for each stream that replays, since cuBLAS has workspaces for each."""
    return torch.cuda.Stream(stream.device, priority=-1)


@contextmanager
def _pinned_workspaces(stream: Any) -> Iterator[None]:
    """Have cuBLAS allocate its workspaces in a pool that is never given up.

    A graph holds their addresses. But `torch.compile` frees them, and so may dropping any graph.
    """

    def multiply() -> None:
        x = torch.empty(16, 16, dtype=torch.half, device=stream.device)
        torch.addmm(x[0], x.mm(x), x)

    graph = _captured(multiply, stream.device, _pinning.get(stream), draws=False)
    try:
        yield
    finally:
        _pinning[stream] = graph  # which drops the last one, so not before


def _captured(work: Callable[[], Any], device: torch.device, beside: Any, *, draws: bool) -> Any:
    """A graph in the pool of the graph `beside`, if there is one.

    `torch.cuda.graph` would wait for the device, and empty the allocator's cache.
    """
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle() if beside is None else beside.pool()
    # A replay writes to tensors of the generator's that are made here, and may be in another mode.
    with _spare_generator(device, wanted=not draws), torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
        graph.capture_end()
    except BaseException:
        with suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the graph is empty
            graph.capture_end()
        # Torch's allocator and its generator may still think that it is capturing.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        if draws:
            _reset_generator(device)
        raise
    return graph


def _reset_generator(device: torch.device) -> None:
    """Only a capture that succeeds does so."""
    graph, anything = torch.cuda.CUDAGraph(), torch.empty(1, device=device)
    with torch.inference_mode(False):
        graph.capture_begin(capture_error_mode="thread_local")
    anything.zero_()
    graph.capture_end()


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
