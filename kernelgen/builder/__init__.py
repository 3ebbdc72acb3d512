"""From a project's sources to `build/<variant>/`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ..project import StrPath, find_project
from .store import replace_build
from .variant import noarch_variant, read_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    root: Path  # holds build/<variant>/
    variants: tuple[str, ...]
    changed: bool


def build(project: StrPath | None = None) -> Build:
    """Build a project. The same sources give the same bytes; a failure keeps the last build."""
    found = find_project(project)
    sources = read_sources(found)
    variants = [noarch_variant(found, sources, device) for device in found.devices]
    changed = replace_build(found.root, variants)
    if changed:
        log.info("Built %s", found.name)
    return Build(found.root, tuple(variant.name for variant in variants), changed)
