"""Write, check and publish fast kernels that stock Transformers loads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import KernelgenError, UsageError

if TYPE_CHECKING:
    from .benchmark import bench
    from .builder import build
    from .checks import check
    from .environment import doctor
    from .hub.push import push
    from .load import from_pretrained
    from .pipeline import optimize
    from .scaffold import fuse, new
    from .survey import scan

# Imported on first use, so that `--help` and an unchanged build never pay for torch.
_HOMES = {
    "bench": "benchmark",
    "build": "builder",
    "check": "checks",
    "doctor": "environment",
    "from_pretrained": "load",
    "fuse": "scaffold",
    "new": "scaffold",
    "optimize": "pipeline",
    "push": "hub.push",
    "scan": "survey",
}

__all__ = [
    "KernelgenError",
    "UsageError",
    "bench",
    "build",
    "check",
    "doctor",
    "from_pretrained",
    "fuse",
    "new",
    "optimize",
    "push",
    "scan",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelgen' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
