"""Standing in for a GPU that isn't present: what a package launches there, and compiling that.

The process must have imported Triton with its interpreter off.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from ..core.errors import root_cause


class Gpu(NamedTuple):
    name: str
    kind: str  # as a build variant names it
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most for one program


GPUS = (
    Gpu("sm_80", "cuda", (8, 0), 108, 163 * 1024),
    Gpu("sm_90", "cuda", (9, 0), 132, 227 * 1024),
    Gpu("sm_120", "cuda", (12, 0), 170, 99 * 1024),  # as little as sm_86 and sm_89 have
    Gpu("gfx942", "rocm", (9, 4), 304, 64 * 1024),
)


class Planned(NamedTuple):
    """A launch that wasn't made."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def place(self) -> tuple[str, int]:
        return self.kernel.fn.__code__.co_filename, self.kernel.fn.__code__.co_firstlineno

    @property
    def constants(self) -> dict[str, Any]:
        """With the launch's options, such as `num_stages`."""
        given = dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs
        variables = {p.name for p in self.kernel.params if not p.is_constexpr}
        return {name: value for name, value in given.items() if name not in variables}

    @property
    def is_float32(self) -> bool:
        tensors = [getattr(value, "base", value) for value in (*self.args, *self.kwargs.values())]
        return not {torch.bfloat16, torch.float16} & {getattr(t, "dtype", None) for t in tensors}


@contextmanager
def pretending(
    gpu: Gpu, package: ModuleType, size_of: Callable[[dict[str, Any]], Any]
) -> Iterator[list[Planned]]:
    """CPU tensors say that they are on `gpu`, and Triton's launches are listed, not made.

    An autotuner leaves out what doesn't fit, so it gets its config with the least `size_of`.
    """
    import triton
    from triton.runtime.autotuner import Autotuner

    launches: list[Planned] = []
    index = GPUS.index(gpu)  # packages remember their answers by device

    def plan(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        named = {name: _without_data(value) for name, value in kwargs.items()}
        launches.append(Planned(kernel, tuple(map(_without_data, args)), named))

    def smallest(tuner: Any, _: Any) -> list[Any]:
        return [min(tuner.configs, key=lambda config: size_of(config.all_kwargs()))]

    _use_driver(gpu)
    _forget_answers(package)
    major, minor = gpu.capability
    card = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.processors,
        shared_memory_per_block_optin=gpu.shared_bytes,
        warp_size=_warp_size(gpu),
    )
    answers: dict[str, Any] = {
        "get_device_capability": lambda *_, **__: gpu.capability,
        "get_device_properties": lambda *_, **__: card,
        "get_device_name": lambda *_, **__: gpu.name,
        "current_device": lambda: index,
        "device": nullcontext,
        "is_current_stream_capturing": lambda: False,
    }
    with ExitStack() as patches:
        for change in (
            patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False, get_device=lambda _: index),
            patch.multiple(torch.cuda, **answers),
            patch.object(torch.version, "hip", "7.0" if gpu.kind == "rocm" else None),
            patch.dict(os.environ, CC=sys.executable),  # nothing is launched, so no C is compiled
            patch.object(triton.JITFunction, "run", plan),
            patch.multiple(Autotuner, prune_configs=smallest, _bench=lambda *_, **__: [0.0] * 3),
        ):
            patches.enter_context(change)
        yield launches


def compiled_for(gpu: Gpu, launch: Planned) -> int | str:
    """The bytes of shared memory that the launch needs, or the compiler's complaint."""
    _use_driver(gpu)
    try:
        return launch.kernel.warmup(*launch.args, grid=(1,), **launch.kwargs).metadata.shared
    except Exception as error:
        cause = root_cause(error)
        lines = str(getattr(cause, "error_message", None) or cause).strip().splitlines()
        return f"{type(cause).__name__}: {' '.join(lines[:3])[:300]}"


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def _without_data(value: Any) -> Any:
    """The compiler needs only a tensor's dtype, and a launch may be kept for minutes."""
    if type(value) is tuple:
        return tuple(map(_without_data, value))
    return torch.empty(1, dtype=value.dtype) if isinstance(value, torch.Tensor) else value


def _use_driver(gpu: Gpu) -> None:
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("hip", gpu.name, _warp_size(gpu))
    if gpu.kind == "cuda":
        target = GPUTarget("cuda", int(gpu.name.removeprefix("sm_")), _warp_size(gpu))
    limits = {"max_shared_mem": gpu.shared_bytes, "multiprocessor_count": gpu.processors}
    driver = SimpleNamespace(
        get_current_device=lambda: GPUS.index(gpu),
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda device: limits),
    )
    triton.runtime.driver.set_active(driver)


def _warp_size(gpu: Gpu) -> int:
    return 64 if gpu.kind == "rocm" else 32


def _forget_answers(package: ModuleType) -> None:
    """A cached setting may come from the last GPU, where its key names no device."""
    own = re.compile(rf"{re.escape(package.__name__)}(?!\._support)\b")  # those keys all do
    for name in [*filter(own.match, sys.modules)]:
        for value in vars(sys.modules[name]).values():
            if type(value).__module__ == "functools" and hasattr(value, "cache_clear"):
                value.cache_clear()
