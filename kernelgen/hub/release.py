"""What a push uploads, held in memory from before the check until the commit."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

from ..benchmark import card_section
from ..builder import build
from ..builder.store import read_tree
from ..builder.variant import Files
from ..errors import UsageError
from ..project import Project, read_text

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
    variants = build(project.root).variants
    if not variants:
        raise UsageError(f"{project.name} builds no variant.", "List `backends` in build.toml.")
    return read_release(project, variants)


def read_release(project: Project, variants: Iterable[str]) -> Release:
    """The build as it is on disk, with the benchmarks and the card."""
    files = {
        f"build/{variant}/{name}": content
        for variant in variants
        for name, content in read_tree(project.root / "build" / variant).items()
    }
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


def variant_of(path: str) -> str | None:
    parts = path.split("/")
    return parts[1] if len(parts) > 2 and parts[0] == "build" else None


def variants_among(paths: Iterable[str]) -> list[str]:
    return sorted({variant for path in paths if (variant := variant_of(path))})


def metadata_path(variant: str) -> str:
    return f"build/{variant}/metadata.json"


def sources_of(metadata: bytes | None) -> str | None:
    """The hash that ends a variant's id. None when the loader couldn't read the metadata."""
    try:
        return json.loads(metadata or b"")["id"].rpartition("_")[2]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
