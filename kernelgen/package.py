"""A built package, wherever it came from: a project, a folder of builds, or the Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .builder import refresh
from .card import Use, parse_use, read_uses
from .errors import UsageError
from .project import Project, StrPath, enclosing_project, find_project, read_text


@dataclass(frozen=True)
class Package:
    root: Path  # holds build/<variant>/
    uses: tuple[Use, ...]
    card: str = ""
    project: Project | None = None


def open_package(
    target: StrPath | None = None,
    *,
    use: Sequence[str] = (),
    version: int | None = None,
    trust_remote_code: bool = False,
) -> Package:
    """The package at `target`. A project is rebuilt first, if its sources have changed."""
    folder = Path(target or ".").expanduser()
    project = None
    if not folder.exists() and _could_be_repo(str(target)):
        from .hub.download import download_package

        folder = download_package(str(target), version, trust_remote_code=trust_remote_code)
    elif enclosing_project(folder) or not any(folder.glob("build/*/metadata.json")):
        project = find_project(folder)
        folder = refresh(project).root

    cards = [project.card] if project else [folder / "CARD.md", folder / "README.md"]
    card = next((read_text(path) for path in cards if path.is_file()), "")
    uses = tuple(map(parse_use, use)) or read_uses(card)
    return Package(folder.resolve(), uses, card, project)


def require_uses(package: Package) -> tuple[Use, ...]:
    if not package.uses:
        raise UsageError(
            f"The card in {package.root} shows no KernelConfig, so nothing says what to replace.",
            "Give the mapping, for example: --use RMSNorm=MyRMSNorm",
        )
    return package.uses


def _could_be_repo(text: str) -> bool:
    text = text.strip()
    return "://" in text or (text.count("/") == 1 and not text.startswith((".", "/", "~")))
