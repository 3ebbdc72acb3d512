"""From a project's sources to `build/<variant>/`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from ..project import Project, StrPath, find_project
from .archs import parse_archs
from .compiled import compiled_variant, last_compiled
from .portability import OLDER_TOOLCHAIN, portability_problem
from .store import replace_build
from .variant import Files, Variant, noarch_variant, read_sources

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
    found = find_project(project)
    sources = read_sources(found)
    if found.backend == "cuda":
        return _store(found, sources, compiled_variant(found, sources, archs))
    if archs:
        raise UsageError(
            f"{found.name} is a Triton project, which compiles for the GPU that it runs on.",
            "Leave out --arch.",
        )
    return _store(found, sources, None)


def refresh(project: Project) -> Build:
    """Build only if the sources have changed, and then for the same GPUs as last time."""
    if project.backend != "cuda" or (last := last_compiled(project)) is None:
        return build(project.root)
    sources = read_sources(project)
    if last.is_from(project, sources):
        return _store(project, sources, last.variant)
    return _store(project, sources, compiled_variant(project, sources, last.archs))


def _store(project: Project, sources: Files, compiled: Variant | None) -> Build:
    # Where the binary doesn't serve, the loader takes one of these, which run the reference.
    devices = dict.fromkeys(("cpu", "cuda", *project.devices) if compiled else project.devices)
    variants = [noarch_variant(project, sources, device) for device in devices]
    variants += [compiled] if compiled else []
    changed = replace_build(project.root, variants)
    if changed:
        log.info("Built %s", project.name)
        if compiled and (problem := portability_problem(project.root / "build" / compiled.name)):
            log.warning("%s %s", problem, OLDER_TOOLCHAIN)
    return Build(project.root, tuple(variant.name for variant in variants), changed)
