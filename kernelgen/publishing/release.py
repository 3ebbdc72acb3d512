"""What a push uploads, held in memory from before the check until the commit."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..benchmark import card_section
from ..builder import build_into
from ..builder.ignored import without_ignored
from ..core.errors import UsageError
from ..core.files import Files, read_tree
from ..core.project import Project, read_text
from ..hub.names import metadata_path, variants_among

BENCHMARKS = "benchmarks/benchmark*.py"


@dataclass(frozen=True)
class Release:
    version: int
    files: Files  # by their path in the repo: build/ and benchmarks/
    card: str

    @property
    def variants(self) -> list[str]:
        return variants_among(self.files)

    @property
    def sources(self) -> str:
        return str(sources_of(self.files[metadata_path(self.variants[0])]))


def build_release(project: Project, folder: Path | None = None) -> Release:
    """Build under `folder`, or else in the project, for every GPU in build.toml."""
    folder = folder or project.root
    if not (variants := build_into(project, folder).variants):
        raise UsageError(f"{project.name} builds no variant.", "List `backends` in build.toml.")
    return read_release(project, folder, variants)


def read_release(project: Project, folder: Path, variants: Sequence[str]) -> Release:
    """The build as it is on disk, with the benchmarks and the card."""
    files = {
        f"build/{variant}/{path}": content
        for variant in variants
        for path, content in read_tree(folder / "build" / variant).items()
    }
    benchmarks = sorted(project.root.glob(BENCHMARKS))
    for path in [*benchmarks, project.card]:
        if not path.resolve().is_relative_to(project.root):
            raise UsageError(
                f"{path} is behind a link that leads out of the project.",
                "Copy it in, or remove it.",
            )
    benchmarks = without_ignored(project.root, benchmarks)
    files |= {f"benchmarks/{path.name}": read_text(path).encode() for path in benchmarks}
    card = read_text(project.card) if project.generated or project.card.exists() else ""
    if speed := card_section(project, str(sources_of(files.get(metadata_path(variants[0]))))):
        card = f"{card.rstrip()}\n\n{speed}\n"
    return Release(project.version, files, card)


def sources_of(metadata: bytes | None) -> str | None:
    """The hash that ends a variant's id. None when the loader couldn't read the metadata."""
    try:
        return json.loads(metadata or b"")["id"].rpartition("_")[2]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def archs_of(metadata: bytes | None) -> list[str]:
    """The GPUs that a variant is compiled for. Empty when it doesn't say."""
    backend = json.loads(metadata).get("backend", {}) if metadata and sources_of(metadata) else {}
    return backend.get("archs") or []
