"""Which of a package's kernels a call launches."""

import re
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from .setup import Setup
from .verdict import Skipped


def launched_by(setup: Setup, action: Callable[[], object]) -> set[str]:
    """The names of the package's own kernels that `action` launches."""
    if not setup.gpu:
        before = len(setup.interpreter.launches)
        action()
        return {launch.name for launch in setup.interpreter.launches[before:]}

    # A package may launch a compiled kernel without Triton's dispatch, so ask the profiler.
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        torch.ones(1, device=setup.device).add_(1)
        action()
        torch.cuda.synchronize()
    ran = {event.name for event in profiler.events() if event.device_type.name == "CUDA"}
    if not ran:
        raise Skipped("The profiler sees nothing on this GPU.")
    triton = {kernel.name for kernel in setup.triton_kernels}
    libraries = [path.read_bytes() for path in setup.variant.rglob("*.so")]
    return (ran & triton) | {
        name
        for name in map(_cuda_name, ran - triton)
        if name
        and any(f"{len(name)}{name}".encode() in library for library in libraries)  # mangled
    }


def _cuda_name(signature: str) -> str:
    """The bare name of a C++ kernel, or "" for a copy or one of PyTorch's own."""
    qualified = re.split(r"[<(]", signature.replace("(anonymous namespace)", ""))[0]
    return "" if re.search(r"\b(at|std)::", qualified) else re.split(r"::| ", qualified)[-1]
