"""The private names of `kernels`: its cache, its choice of variant, and what a module registers."""

from itertools import product
from typing import Any

from kernels._internals._versions import _get_available_versions_from_cache
from kernels._internals.archs import _supports_cuda_capability
from kernels._internals.variants import _resolve_variant_for_system, parse_variant
from packaging.version import Version

_NEWEST = Version("999.0")


def kernel_functions(module: Any) -> dict[str, Any]:
    """The functions that `module` lets kernels replace, by registered name."""
    return getattr(module, "_kernel_funcs", {})


def repo_id_of(repository: Any) -> str:
    """The Hub id behind a `LayerRepository`."""
    return repository._repo_id


def cached_versions(repo_id: str) -> list[int]:
    """The versions of a repo that the loader would find in its cache, in offline mode."""
    return list(_get_available_versions_from_cache(repo_id))


def is_placeholder(forward: Any) -> bool:
    """Whether this is the empty `forward` that Transformers gives a Layout that has none."""
    return bool(forward.__code__.co_name == "_noop_forward")


def hides(other: str, ours: str) -> bool:
    """Whether some machine that could run `ours` would be given `other`."""
    try:
        pair: list[Any] = [parse_variant(other), parse_variant(ours)]
    except ValueError:  # the loader ignores a folder with such a name
        return False
    # Only a compiled variant requires more of a machine than a backend. So it is enough to try
    # the machines that can be described by combining the two variants' own requirements.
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
