"""A project's C++ and CUDA sources, as `[torch]` and `[kernel.*]` in build.toml list them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UsageError
from ..project import Project, read_text, read_toml
from .archs import DEFAULT_ARCHS, Arch, parse_archs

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
    stable_abi: tuple[int, int]
    archs: tuple[Arch, ...]

    def inputs(self, path: str) -> dict[str, bytes]:
        """A file, and every listed file that it names, however indirectly."""
        found, waiting = {}, [path]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = self.files[name]
                lines = re.findall(rb"#\s*(?:include|define).*", found[name])
                named = b"\n".join(lines).decode()
                waiting += [other for other in self.files if PurePosixPath(other).name in named]
        return found


def read_native(project: Project) -> Native:
    manifest = project.root / "build.toml"
    values = read_toml(manifest).unwrap()
    torch = _table(values, "torch", manifest)
    kernels = _table(values, "kernel", manifest)
    tables = [_table(kernels, name, manifest) for name in kernels]
    tables = [table for table in tables if table.get("language") == "cpp-cuda"]
    if not tables:
        raise UsageError(
            f'{manifest} has no [kernel.<name>] with language = "cpp-cuda".',
            "Add one that lists the .cu files as `src`.",
        )

    files, units, capabilities = {}, {}, []
    for table in (torch, *tables):
        texts = {key: _texts(table, key, manifest) for key in _LISTS}
        includes = [f"-I{_inside(project, folder)}" for folder in texts["include"]]
        host_flags = [f"-Xcompiler={flag}".replace(",", r"\,") for flag in texts["cxx-flags"]]
        capabilities += texts["cuda-capabilities"]
        for path in (_inside(project, name) for name in texts["src"]):
            files[path] = read_text(project.root / path).encode()
            if (suffix := PurePosixPath(path).suffix) in _COMPILED:
                flags = texts["cuda-flags"] if suffix == ".cu" else host_flags
                units[path] = Unit(path, (*includes, *flags))
    archs = parse_archs(capabilities) if capabilities else DEFAULT_ARCHS
    return Native(files, tuple(units.values()), _stable_abi(torch, manifest), archs)


def unlisted(project: Project, native: Native) -> list[str]:
    """Sources and headers in csrc/ that the build doesn't see."""
    paths = (path.relative_to(project.root) for path in sorted(project.root.glob("csrc/**/[!.]*")))
    sources = (path.as_posix() for path in paths if path.suffix in {*_COMPILED, ".h", ".cuh"})
    return [path for path in sources if path not in native.files]


_LISTS = ("src", "include", "cuda-flags", "cxx-flags", "cuda-capabilities")


def _table(parent: dict[str, Any], key: str, manifest: Path) -> dict[str, Any]:
    if not isinstance(table := parent.get(key, {}), dict):
        raise UsageError(f"{manifest}: `{key}` holds {table!r}.", "Make it a table.")
    return table


def _texts(table: dict[str, Any], key: str, manifest: Path) -> list[str]:
    texts = table.get(key, [])
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise UsageError(f"{manifest}: `{key}` holds {texts!r}.", "Make it a list of quoted texts.")
    return [text.strip() for text in texts]


def _inside(project: Project, name: str) -> str:
    path = PurePosixPath(os.path.normpath(name))
    climbs = path.is_absolute() or ".." in path.parts
    if climbs or not (project.root / path).resolve().is_relative_to(project.root):
        raise UsageError(
            f"build.toml lists {name}, which leads out of the project.",
            "Copy it in, and give its path from the project's folder.",
        )
    return str(path)


def _stable_abi(torch: dict[str, Any], manifest: Path) -> tuple[int, int]:
    version = torch.get("stable-abi")
    version = version.get("cuda") if isinstance(version, dict) else version
    match = re.fullmatch(r"(\d+)\.(\d+)", version.strip()) if isinstance(version, str) else None
    if match is None or (int(match[1]), int(match[2])) < (2, 10):
        raise UsageError(
            f"{manifest}: this build needs Torch's stable ABI, at 2.10 or later.",
            'Under [torch], set stable-abi = { cuda = "2.10" }.',
        )
    return int(match[1]), int(match[2])
