"""From a project's sources to `build/<variant>/`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import Files, one_writer
from ..core.project import Project, StrPath, find_project
from .archs import Arch, parse_archs
from .compiled import compiled_variant, last_compiled
from .portability import OLDER_TOOLCHAIN, portability_problem
from .store import replace_build
from .variant import Variant, noarch_variant, read_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    root: Path  # holds build/<variant>/
    variants: tuple[str, ...]
    changed: bool


def build(project: StrPath | None = None, *, arch: str | Sequence[str] | None = None) -> Build:
    """Build a project. The same sources give the same bytes; a failure keeps the last build.

    `arch` compiles a CUDA project for these GPUs, such as "sm_90", in place of build.toml's.
    """
    archs = None if arch is None else parse_archs(arch)
    found = find_project(project, any_author=True)
    return build_into(found, found.root, archs)


def build_into(project: Project, folder: Path, archs: Sequence[Arch] | None = None) -> Build:
    """Build under `folder/build`. If that is elsewhere, nothing in the project is written."""
    sources = read_sources(project)
    if project.backend == "cuda":
        return _store(project, folder, sources, compiled_variant(project, folder, sources, archs))
    if archs:
        raise UsageError(
            f"{project.name} is a Triton project, which compiles for the GPU that it runs on.",
            "Leave out --arch.",
        )
    return _store(project, folder, sources, None)


def refresh(project: Project) -> Build:
    """Build only if the sources have changed, and then for the same GPUs as last time."""
    if project.backend != "cuda" or (last := last_compiled(project)) is None:
        return build_into(project, project.root)
    sources = read_sources(project)
    compiled = last.variant
    if not last.is_from(project, sources):
        compiled = compiled_variant(project, project.root, sources, last.archs)
    return _store(project, project.root, sources, compiled)


def _store(project: Project, folder: Path, sources: Files, compiled: Variant | None) -> Build:
    # Where the binary can't load, the loader takes one of these, which run the PyTorch reference.
    devices = dict.fromkeys(("cpu", "cuda", *project.devices) if compiled else project.devices)
    if compiled and not project.generated:  # its Python code has no reference to run
        devices = {}
    variants = [noarch_variant(project, sources, device) for device in devices]
    variants += [compiled] if compiled else []
    with one_writer(folder.resolve() / "build"):  # each rank of a training run may load the project
        changed = replace_build(folder, variants)
    if changed:
        log.info("Built %s", project.name)
        if compiled and not project.generated and (rest := set(project.devices) - {"cuda"}):
            log.warning("Only kernel-builder can build it for %s.", ", ".join(sorted(rest)))
        if compiled and (problem := portability_problem(folder / "build" / compiled.name)):
            log.warning("%s %s", problem, OLDER_TOOLCHAIN)
    return Build(folder, tuple(variant.name for variant in variants), changed)
