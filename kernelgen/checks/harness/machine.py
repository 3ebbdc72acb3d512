"""What the checks run on."""

import platform
from importlib import metadata, util

import torch


def has_gpu() -> bool:
    return torch.cuda.is_available()


def interprets() -> bool:
    """Whether Triton kernels run on CPU tensors here."""
    if util.find_spec("triton") is None:
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)


def compiles() -> bool:
    """Whether Triton can compile here, which it can't once it interprets."""
    return util.find_spec("triton") is not None and not interprets()


def describe() -> str:
    if has_gpu():
        return str(torch.cuda.get_device_name())
    return f"{platform.machine()} CPU" + ", Triton's interpreter" * interprets()


def versions() -> dict[str, str]:
    found = {"transformers": "", "torch": str(torch.__version__), "kernels": "", "triton": ""}
    for name in found:
        try:
            found[name] = found[name] or metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def is_healthy() -> bool:
    """False after a fault or a failed capture on the GPU, which would fail every later check."""
    try:
        if has_gpu():
            torch.rand(1, device="cuda").item()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
