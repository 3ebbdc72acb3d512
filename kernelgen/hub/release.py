"""What a push uploads, held in memory from before the check until the commit."""

import json
from dataclasses import dataclass

from ..benchmark import card_section
from ..builder import build
from ..builder.store import read_tree
from ..builder.variant import Files
from ..errors import UsageError
from ..project import Project, read_text
from .names import metadata_path, variants_among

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


def build_release(project: Project) -> Release:
    build(project.root)  # for every GPU in build.toml, whatever `--arch` built last
    release = read_release(project)
    if not release.variants:
        raise UsageError(f"{project.name} builds no variant.", "List `backends` in build.toml.")
    return release


def read_release(project: Project) -> Release:
    """The build as it is on disk, with the benchmarks and the card."""
    files = {f"build/{path}": data for path, data in read_tree(project.root / "build").items()}
    benchmarks = sorted(project.root.glob(BENCHMARKS))
    for path in [*benchmarks, project.card]:
        if not path.resolve().is_relative_to(project.root):
            raise UsageError(
                f"{path} is behind a link that leads out of the project.",
                "Copy it in, or remove it.",
            )
    files |= {f"benchmarks/{path.name}": read_text(path).encode() for path in benchmarks}
    card = read_text(project.card)
    if speed := card_section(project):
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
