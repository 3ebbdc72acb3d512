"""The process that compiles recorded launches. The interpreter can't be on in it."""

import json
import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import triton
from kernels import get_local_kernel
from triton.backends.compiler import GPUTarget

from .interpreter import Launch

_TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _AbsentGpu:
    """Enough of a driver for `warmup`, which specialises and compiles as a real launch does."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return _TARGETS[self.name]


class _Reader(pickle.Unpickler):
    def persistent_load(self, name: tuple[str, str]) -> Any:
        return _kernel(*name)


def _kernel(module: str, name: str) -> Any:
    for found in vars(import_module(module)).values():
        while isinstance(found, triton.KernelInterface):
            if isinstance(found, triton.JITFunction) and found.__name__ == name:
                return found
            found = found.fn  # under an autotuner, for one
    return None


def _compile(target: str, launch: Launch) -> dict[str, Any]:
    if (kernel := _kernel(launch.module, launch.name)) is None:
        return {"unfound": launch.name}
    triton.runtime.driver.set_active(_AbsentGpu(target))
    try:
        compiled = kernel.warmup(*launch.args, grid=(1,), **launch.kwargs)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = str(getattr(cause, "error_message", None) or cause).strip().splitlines()
        place = kernel.fn.__code__.co_filename, kernel.fn.__code__.co_firstlineno
        return {"error": f"{type(cause).__name__}: {' '.join(lines[:3])[:300]}", "place": place}
    return {"shared": compiled.metadata.shared}


def main(variant: Path, job: Path, results: Path) -> None:
    sys.modules["transformers"] = None  # type: ignore[assignment]  # seconds, and no kernel needs it
    get_local_kernel(variant)
    with job.open("rb") as work, results.open("a", buffering=1) as lines:
        for _, target, launch in _Reader(work).load():
            print(json.dumps(_compile(target, launch)), file=lines)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
