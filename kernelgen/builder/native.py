"""A project's C++ and CUDA sources, as `[torch]` and `[kernel.*]` in build.toml list them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..core.errors import UsageError
from ..core.project import Project, read_text
from ..core.toml_table import TomlTable
from .archs import DEFAULT_ARCHS, Arch, parse_archs
from .settings import ELSEWHERE, is_cuda, read_settings

_COMPILED = {".cu", ".cpp", ".cc", ".cxx"}


@dataclass(frozen=True)
class Unit:
    """A file to compile, with the flags that its table asks for."""

    path: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Native:
    files: Mapping[str, bytes]  # by their path in the project, headers included
    units: tuple[Unit, ...]
    stable_abi: tuple[int, int] | None  # None: the binary serves one version of Torch
    archs: tuple[Arch, ...]

    def inputs(self, path: str) -> dict[str, bytes]:
        """A file, and every listed file that it includes, directly or not."""
        found, waiting = {}, [path]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = self.files[name]
                lines = re.findall(rb"#\s*(?:include|define).*", found[name])
                named = b"\n".join(lines).decode()
                waiting += [other for other in self.files if PurePosixPath(other).name in named]
        return found


def read_native(project: Project) -> Native:
    manifest = read_settings(project).tables
    torch, kernels = manifest.table("torch"), _kernel_tables(manifest)
    files, units = {}, {}
    for table in (torch, *kernels):
        texts = {key: table.texts(key) for key in ("src", "include", "cuda-flags", "cxx-flags")}
        includes = [f"-I{_inside(project, folder)}" for folder in texts["include"]]
        host_flags = [f"-Xcompiler={flag}".replace(",", r"\,") for flag in texts["cxx-flags"]]
        for path in (_inside(project, name) for name in texts["src"]):
            files[path] = read_text(project.root / path).encode()
            if (suffix := PurePosixPath(path).suffix) in _COMPILED:
                flags = texts["cuda-flags"] if suffix == ".cu" else host_flags
                units[path] = Unit(path, (*includes, *flags))
    return Native(files, tuple(units.values()), _stable_abi(project, torch), _archs(kernels[0]))


def unlisted(project: Project, native: Native) -> list[str]:
    """Sources and headers in csrc/ that the build doesn't see."""
    paths = (path.relative_to(project.root) for path in sorted(project.root.glob("csrc/**/[!.]*")))
    sources = (path.as_posix() for path in paths if path.suffix in {*_COMPILED, ".h", ".cuh"})
    return [path for path in sources if path not in native.files]


def _kernel_tables(manifest: TomlTable) -> list[TomlTable]:
    parent = manifest.table("kernel")
    kernels = [parent.table(name) for name in parent.values]
    if not kernels:
        raise UsageError(
            f'{manifest.file} has no [kernel.<name>] with language = "cpp-cuda".',
            "Add one that lists the .cu files as `src`.",
        )
    for kernel in kernels:
        if not is_cuda(kernel):
            raise kernel.error("language", 'kernelgen compiles only "cpp-cuda".')
        if set(kernel.texts("depends")) - {"torch"}:
            raise kernel.error("depends", f'kernelgen provides only "torch". {ELSEWHERE}')
        if _archs(kernel) != _archs(kernels[0]):
            fix = f"All kernels go into one binary: list the same GPUs as [{kernels[0].name}]."
            raise kernel.error("cuda-capabilities", fix)
    return kernels


def _archs(kernel: TomlTable) -> tuple[Arch, ...]:
    capabilities = kernel.texts("cuda-capabilities")
    return parse_archs(capabilities) if capabilities else DEFAULT_ARCHS


def _inside(project: Project, name: str) -> str:
    path = PurePosixPath(os.path.normpath(name))
    climbs = path.is_absolute() or ".." in path.parts
    if climbs or not (project.root / path).resolve().is_relative_to(project.root):
        raise UsageError(
            f"build.toml lists {name}, which leads out of the project.",
            "Copy it in, and give its path from the project's folder.",
        )
    return str(path)


def _stable_abi(project: Project, torch: TomlTable) -> tuple[int, int] | None:
    version = torch.values.get("stable-abi")
    version = version.get("cuda") if isinstance(version, dict) else version
    if version is None and not project.generated:
        return None
    match = re.fullmatch(r"(\d+)\.(\d+)", version.strip()) if isinstance(version, str) else None
    if match is None or (int(match[1]), int(match[2])) < (2, 10):
        raise UsageError(
            f"{torch.file}: this build needs Torch's stable ABI, at 2.10 or later.",
            'Under [torch], set stable-abi = { cuda = "2.10" }.',
        )
    return int(match[1]), int(match[2])
