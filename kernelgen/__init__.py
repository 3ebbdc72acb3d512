"""Write, check and publish fast kernels that stock Transformers loads."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import KernelgenError, UsageError

if TYPE_CHECKING:
    from .benchmark import bench
    from .builder import build
    from .checks import check
    from .publishing.push import push
    from .scaffold import fuse, new
    from .tuning import tune
    from .workflows.derive import derive
    from .workflows.doctor import doctor
    from .workflows.optimize import optimize
    from .workflows.pretrained import from_pretrained, kernelize
    from .workflows.scan import scan
    from .workflows.update import update

# Imported on first use, so that `--help` and an unchanged build never pay for torch.
_HOMES = {
    "bench": "benchmark",
    "build": "builder",
    "check": "checks",
    "derive": "workflows.derive",
    "doctor": "workflows.doctor",
    "from_pretrained": "workflows.pretrained",
    "fuse": "scaffold",
    "kernelize": "workflows.pretrained",
    "new": "scaffold",
    "optimize": "workflows.optimize",
    "push": "publishing.push",
    "scan": "workflows.scan",
    "tune": "tuning",
    "update": "workflows.update",
}

__all__ = [
    "KernelgenError",
    "UsageError",
    "bench",
    "build",
    "check",
    "derive",
    "doctor",
    "from_pretrained",
    "fuse",
    "kernelize",
    "new",
    "optimize",
    "push",
    "scan",
    "tune",
    "update",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kernelgen' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
