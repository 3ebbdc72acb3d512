"""A built package, wherever it came from: a project, a folder of builds, or the Hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..builder import refresh
from ..builder.store import is_built_elsewhere
from ..core.card import Use, parse_use, plain_snippets, read_uses
from ..core.errors import UsageError
from ..core.project import (
    Project,
    StrPath,
    enclosing_project,
    find_project,
    is_builders_project,
    read_text,
)


@dataclass(frozen=True)
class Package:
    root: Path  # holds build/<variant>/
    uses: tuple[Use, ...]
    card: str = ""
    project: Project | None = None

    def __fspath__(self) -> str:
        """The folder that a user would name. A project's build can be somewhere else."""
        return str(self.project.root if self.project else self.root)

    __str__ = __fspath__

    @property
    def generated(self) -> bool:
        """Whether it is a kernelgen project, which promises more than the Hub asks for."""
        return bool(self.project and self.project.generated)

    @property
    def has_model(self) -> bool:
        """False if `--from` wrote it."""
        if self.project and self.project.generated:
            return self.project.has_model
        return not plain_snippets(self.card)

    @property
    def is_builders(self) -> bool:
        """Whether it is a kernel-builder source project, written without our rules in mind."""
        return bool(self.project and not self.project.generated)

    @property
    def layer_classes(self) -> list[str]:
        """The classes in `layers.py`, found without running it."""
        files = [
            *self.root.glob("build/*/layers.py"),
            *self.root.glob("build/*/layers/__init__.py"),
        ]
        found = (re.findall(r"(?m)^class ([^\W_]\w*)\(", read_text(file)) for file in files)
        return sorted({name for names in found for name in names})


def open_package(
    target: StrPath | None = None,
    *,
    use: Sequence[str] = (),
    version: int | None = None,
    trust_remote_code: bool = False,
    local_files_only: bool = False,
) -> Package:
    """The package at `target`. A project is rebuilt first, if its sources have changed."""
    if isinstance(target, Package):
        return target
    folder = Path(target or ".").expanduser()
    project = None
    if not folder.exists() and _could_be_repo(str(target)):
        from ..hub.download import download_package

        folder = download_package(
            str(target),
            version,
            trust_remote_code=trust_remote_code,
            local_files_only=local_files_only,
        )
    elif enclosing_project(folder) or is_builders_project(folder) or not _has_build(folder):
        project = find_project(folder, any_author=True)
        folder = project.root
        if project.generated or not is_built_elsewhere(folder):
            refresh(project)
        else:  # kernel-builder's build is taken as it is
            project = None

    cards = [project.card] if project else [folder / "CARD.md", folder / "README.md"]
    card = next((read_text(path) for path in cards if path.is_file()), "")
    uses = tuple(map(parse_use, use)) or read_uses(card)
    return Package(folder.resolve(), uses, card, project)


def require_uses(package: Package) -> tuple[Use, ...]:
    if not package.uses:
        layers = ", ".join(package.layer_classes)
        raise UsageError(
            f"The card in {package.root} shows no KernelConfig, so nothing says what to replace.",
            "Give the mapping, for example: --use RMSNorm=MyRMSNorm"
            + f"\nIts layers.py has {layers}." * bool(layers),
        )
    return package.uses


def _has_build(folder: Path) -> bool:
    return any(folder.glob("build/*/metadata.json"))


def _could_be_repo(text: str) -> bool:
    text = text.strip()
    return "://" in text or (text.count("/") == 1 and not text.startswith((".", "/", "~")))
