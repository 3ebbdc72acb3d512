"""The compiled variant of a CUDA project: one binary for every Torch from the stable ABI's on."""

import hashlib
import json
import logging
import platform
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import UsageError
from ..project import Project
from .archs import Arch, parse_archs
from .compiler import compile_binary, support_files
from .native import read_native, unlisted
from .store import read_tree
from .toolchain import Toolchain, Torch, find_nvcc, find_toolchain, installed_torch
from .variant import Files, Variant, content_hash, digest, ops_module, with_metadata

log = logging.getLogger(__name__)

_PREFIX = "torch-stable-abi"


@dataclass(frozen=True)
class Compiled:
    variant: Variant
    id: str
    archs: tuple[Arch, ...]

    def is_from(self, project: Project, sources: Files) -> bool:
        return self.id.endswith(f"_{content_hash(project, sources)}")


def last_compiled(project: Project) -> Compiled | None:
    """The compiled variant in build/, if it is whole."""
    for folder in sorted(project.root.glob(f"build/{_PREFIX}*-{platform.machine()}-linux")):
        files = read_tree(folder)
        contents = {name: content for name, content in files.items() if name != "metadata.json"}
        try:
            metadata = json.loads(files["metadata.json"])
            if metadata["digest"]["files"] == digest(contents):
                archs = parse_archs(metadata["backend"]["archs"])
                return Compiled(Variant(folder.name, files), str(metadata["id"]), archs)
        except (ValueError, LookupError, TypeError, UsageError):
            continue
    return None


def compiled_variant(project: Project, sources: Files, asked: Sequence[Arch] | None) -> Variant:
    """Compiled for `asked`, or else for build.toml's architectures, unless build/ has that."""
    native, last = read_native(project), last_compiled(project)
    wanted = tuple(asked or native.archs)
    if last and last.archs == wanted and not find_nvcc() and last.is_from(project, sources):
        return last.variant

    toolchain = find_toolchain()
    archs = _known(wanted, toolchain, strict=asked is not None)
    # The loader refuses two different binaries with one id.
    settings = json.dumps([[str(arch) for arch in archs], toolchain.host, digest(support_files())])
    flavour = f"{toolchain.cuda}_{hashlib.sha256(settings.encode()).hexdigest()[:6]}"
    namespace = f"_{project.module}_{flavour}_{content_hash(project, sources)}"
    if last and last.id == namespace:
        return last.variant

    for path in unlisted(project, native):
        log.warning("%s isn't in a `src` list of build.toml, so the build doesn't see it.", path)
    torch = installed_torch()
    _warn_if_unserved(torch, toolchain)
    binary = compile_binary(project.root, native, namespace, archs, toolchain, torch)
    library = f"{namespace}.so"
    files = {**sources, library: binary, "_ops.py": ops_module(namespace, library)}
    backend = {"type": "cuda", "archs": [str(arch) for arch in archs]}
    major, minor = native.stable_abi
    name = f"{_PREFIX}{major}{minor}-{toolchain.cuda}-{platform.machine()}-linux"
    return Variant(name, with_metadata(project, files, namespace, backend))


def _known(archs: Sequence[Arch], toolchain: Toolchain, *, strict: bool) -> tuple[Arch, ...]:
    """Those that this nvcc can compile for. PTX then stands in for the rest of a default list."""
    codes = toolchain.known_archs()
    known = [arch for arch in archs if arch.sm.rstrip("af") in codes]
    if len(known) == len(archs):
        return tuple(archs)
    unknown = ", ".join(arch.sm for arch in archs if arch not in known)
    problem = "nvcc {}.{} can't compile for {}.".format(*toolchain.release, unknown)
    if strict or not known:
        raise UsageError(problem, f"It knows {', '.join(codes)}.")
    log.warning("%s GPUs after %s will compile its PTX.", problem, known[-1].sm)
    return parse_archs([*map(str, known), f"{known[-1].sm}+PTX"])


def _warn_if_unserved(torch: Torch, toolchain: Toolchain) -> None:
    if torch.cuda is None:
        return
    major, minor = map(int, torch.cuda.split(".")[:2])
    if major != toolchain.release[0] or minor < toolchain.release[1]:
        log.warning(
            "This nvcc is %d.%d and this Torch has CUDA %s, so here the loader will pass over the "
            "binary and run PyTorch code. Set CUDA_HOME to a %s toolkit.",
            *toolchain.release,
            torch.cuda,
            torch.cuda,
        )
