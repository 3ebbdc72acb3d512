"""Compiling kernels side by side in other processes, which fill Triton's cache on disk."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any
from unittest.mock import patch

import psutil
import torch

from ..compat import triton as internals
from ..core.processes import Child, ChildFailed, Send, set_time_limit

MOST_PROCESSES, BYTES_EACH = 16, 2**30
LONGEST_COMPILE = 60  # seconds


class CompilerCrashed(Exception):
    """Or it ran out of time. Compiling that kernel here would do the same."""


class Compilers:
    def __init__(self, package: str, folder: Path) -> None:
        cores = len(os.sched_getaffinity(0)) - 1  # one drives the GPU
        count = max(1, min(cores, MOST_PROCESSES, psutil.virtual_memory().available // BYTES_EACH))
        files = internals.modules_with_kernels(package)
        self._children = [
            Child(None, partial(_warm_up, package, folder, files)) for _ in range(count)
        ]
        self._idle: SimpleQueue[Child] = SimpleQueue()
        for child in self._children:
            if files:  # the interpreter compiles nothing
                child.start()
            self._idle.put(child)
        self._threads = ThreadPoolExecutor(count)
        self._jobs: dict[Any, Future[None]] = {}

    @contextmanager
    def ahead(self) -> Iterator[None]:
        """No Triton kernel runs in this block, and those that would have start to compile."""
        # What the kernels would have written may be used as an index.
        with (
            patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
            patch.object(torch, "empty_like", torch.zeros_like),
            internals.without_launches(),
            internals.before_compiling(lambda *kernel: not self._submit(*kernel)),
        ):
            yield

    @contextmanager
    def awaited(self, while_waiting: Callable[[int], None]) -> Iterator[None]:
        """In this block, a launch waits for its kernel. The function is told how many are left."""

        def compiled(key: Any, describe: Callable[[], bytes]) -> bool:
            job = self._submit(key, describe)
            while wait([job], timeout=0.5).not_done:
                while_waiting(sum(not other.done() for other in self._jobs.values()))
            job.result()
            return True

        with internals.before_compiling(compiled):
            yield

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            with suppress(Exception):  # a thread may be reading from it
                child.stop()

    def _submit(self, key: Any, describe: Callable[[], bytes]) -> Future[None]:
        if key not in self._jobs:
            self._jobs[key] = self._threads.submit(self._compile, describe())
        return self._jobs[key]

    def _compile(self, kernel: bytes) -> None:
        child = self._idle.get()
        try:
            list(child.stream(_compile, kernel))
        except ChildFailed as crash:
            raise CompilerCrashed(crash.last_lines(1)) from None
        finally:
            self._idle.put(child)


def _warm_up(package: str, folder: Path, files: list[str]) -> bool:
    """The package's `__init__.py` is left out, since it takes seconds to import Transformers."""
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    for name in files:
        with suppress(Exception):  # its kernels are then compiled where they run
            import_module(name)
    internals.prepare_compiler()
    return True


def _compile(_: Send, kernel: bytes) -> None:
    set_time_limit(LONGEST_COMPILE)
    with suppress(Exception):  # the launch compiles it again, and gets the error itself
        internals.compile_described(kernel)
