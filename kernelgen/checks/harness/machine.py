"""What the checks run on."""

import platform
from importlib import metadata, util

import torch
from packaging.version import Version

from ...errors import UsageError


def has_gpu() -> bool:
    return torch.cuda.is_available()


def interprets() -> bool:
    """Whether Triton kernels run on CPU tensors here."""
    if util.find_spec("triton") is None:
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)


def require_working_interpreter() -> None:
    """Triton 3.6's interpreter fails on any loop over a tensor under NumPy 2.4."""
    if interprets():
        triton, numpy = (Version(metadata.version(name)) for name in ("triton", "numpy"))
        if triton < Version("3.7") and numpy >= Version("2.4"):
            raise UsageError(
                f"With no GPU, check needs Triton's interpreter, and that of Triton {triton} "
                f"doesn't work with NumPy {numpy}.",
                "Upgrade Torch, or run: pip install 'numpy<2.4'",
            )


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
