"""The compiled variant of a CUDA project: one binary, for Torch's stable ABI or one Torch."""

import hashlib
import json
import logging
import platform
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import Files, read_tree
from ..core.project import Project
from .archs import Arch, parse_archs
from .native import Native, read_native, unlisted
from .nvcc import OBJECTS, compile_binary, support_files
from .settings import require_versions
from .toolchain import Toolchain, Torch, find_nvcc, find_toolchain, installed_torch
from .variant import Variant, content_hash, digest, ops_module, with_metadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    variant: Variant
    id: str
    archs: tuple[Arch, ...]

    def is_from(self, project: Project, sources: Files) -> bool:
        return self.id.endswith(f"_{content_hash(project, sources)}")


def last_compiled(project: Project) -> Compiled | None:
    """The compiled variant in build/, if its files match its digest."""
    name = _name(read_native(project), "*")
    for folder in sorted(project.root.glob(f"build/{name}")):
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


def compiled_variant(
    project: Project, folder: Path, sources: Files, asked: Sequence[Arch] | None
) -> Variant:
    """Compile for `asked`, or else for build.toml's architectures. Reuses a matching build.

    Object files are cached under `folder`.
    """
    native, last = read_native(project), last_compiled(project)
    wanted = tuple(asked or native.archs)
    if last and last.archs == wanted and not find_nvcc() and last.is_from(project, sources):
        return last.variant

    toolchain, torch = find_toolchain(), installed_torch()
    require_versions(project, cuda=toolchain.release, torch=torch.release)
    archs = _known(wanted, toolchain, strict=asked is not None)
    # The loader refuses two different binaries with one id.
    settings = [[str(arch) for arch in archs], toolchain.host, digest(support_files())]
    settings += [] if native.stable_abi else [torch.version]
    flavour = f"{toolchain.cuda}_{hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]}"
    namespace = f"_{project.module}_{flavour}_{content_hash(project, sources)}"
    if last and last.id == namespace:
        return last.variant

    for path in unlisted(project, native):
        log.warning("%s isn't in a `src` list of build.toml, so the build doesn't see it.", path)
    if not native.stable_abi:
        log.warning(
            "%s doesn't use Torch's stable ABI, so this binary serves Torch %d.%d only.",
            *(project.name, *torch.release),
        )
    _warn_if_unserved(torch, toolchain)
    if folder != project.root and (project.root / OBJECTS).is_dir():
        shutil.copytree(project.root / OBJECTS, folder / OBJECTS)
    binary = compile_binary(folder, native, namespace, archs, toolchain, torch)
    library = f"{namespace}.so"
    files = {**sources, library: binary, "_ops.py": ops_module(namespace, library)}
    backend = {"type": "cuda", "archs": [str(arch) for arch in archs]}
    return Variant(_name(native, toolchain.cuda), with_metadata(project, files, namespace, backend))


def _name(native: Native, cuda: str) -> str:
    if native.stable_abi:
        framework = "torch-stable-abi{}{}".format(*native.stable_abi)
    else:
        framework = "torch{}{}-cxx11".format(*installed_torch().release)
    return f"{framework}-{cuda}-{platform.machine()}-linux"


def _known(archs: Sequence[Arch], toolchain: Toolchain, *, strict: bool) -> tuple[Arch, ...]:
    """The archs that this nvcc knows. Unless `strict`, PTX covers the newer ones that it lacks."""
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
            "This nvcc is %d.%d and this Torch has CUDA %s, so here the loader will skip the "
            "binary. Set CUDA_HOME to a %s toolkit.",
            *toolchain.release,
            torch.cuda,
            torch.cuda,
        )
