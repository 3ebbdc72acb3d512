"""Which machines the loader gives a variant to. The private names of `kernels` are here only."""

from itertools import product
from typing import Any

from kernels._internals.archs import _supports_cuda_capability
from kernels._internals.variants import _resolve_variant_for_system, parse_variant
from packaging.version import Version

_NEWEST = Version("999.0")


def hides(other: str, ours: str) -> bool:
    """Whether some machine that could run `ours` would be given `other`."""
    try:
        pair: list[Any] = [parse_variant(other), parse_variant(ours)]
    except ValueError:  # the loader passes over such a folder
        return False
    # Only a compiled variant asks more of a machine than its backend. If any machine accepts
    # both, one that is put together from their own demands does.
    compiled = [variant for variant in pair if getattr(variant, "system", None)]
    frameworks = [variant.framework for variant in compiled if hasattr(variant, "framework")]
    versions = [framework.version for framework in frameworks] or [_NEWEST]
    for variant, torch, tvm_ffi, cxx11 in product(compiled, versions, versions, (True, False)):
        if variant.backend is None:  # compiled for every backend
            return True
        accepted, _ = _resolve_variant_for_system(
            pair,
            variant.backend,
            variant.system.platform,
            variant.system.os,
            torch_version=torch,
            torch_cxx11_abi=cxx11,
            tvm_ffi_version=tvm_ffi,
            macos_version=_NEWEST,
            python_version=_NEWEST,
        )
        if accepted == pair:  # both, and `other` first
            return True
    return False


def drops_gpus(old: list[str], new: list[str]) -> bool:
    """Whether the loader accepts some GPU for the `old` CUDA archs and not for the `new`."""
    return any(
        _supports_cuda_capability(old, gpu) and not _supports_cuda_capability(new, gpu)
        for gpu in product(range(100), range(10))
    )
