"""A project on disk: finding it, and reading `kernelgen.toml` and `build.toml`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from tomlkit.exceptions import TOMLKitError

from .errors import SeveralProjects, UsageError, suggest

FORMAT = 1
MANIFEST = "kernelgen.toml"
MODEL_CONFIG = "model-config.json"
BACKENDS = ("triton", "cuda")
PACKAGE_NAME = re.compile(r"[a-z][-a-z0-9]*[a-z0-9]")

StrPath = str | PathLike[str]
T = TypeVar("T")


@dataclass(frozen=True)
class KernelEntry:
    """One kernel of a project: its class in `layers.py`, and the recipe that wrote it."""

    layer: str
    recipe: str


@dataclass(frozen=True)
class Project:
    root: Path
    # From kernelgen.toml.
    model: str
    backend: str
    kernels: tuple[KernelEntry, ...]
    # From build.toml, which kernel-builder reads too.
    name: str
    version: int
    license: str
    devices: tuple[str, ...]
    repo_id: str | None

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def sources(self) -> Path:
        return self.root / "torch-ext" / self.module

    @property
    def card(self) -> Path:
        return self.root / "CARD.md"

    @property
    def model_config(self) -> Path:
        """The config that the project was written for, kept so that checks need no network."""
        return self.root / MODEL_CONFIG


def read_text(path: Path) -> str:
    """A file that people edit, with any BOM and CRLF gone."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UsageError(f"{path} is missing.", "Restore it.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} isn't UTF-8 text.", "Save it as UTF-8.") from None


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(read_text(path))
    except TOMLKitError as error:
        raise UsageError(f"{path} isn't valid TOML: {error}", "Mend that line.") from None


def enclosing_project(folder: Path) -> Path | None:
    """The root of the project that holds `folder`."""
    folder = folder.resolve()
    return next((p for p in (folder, *folder.parents) if (p / MANIFEST).is_file()), None)


def find_project(folder: StrPath | None = None, *, prefer: str | None = None) -> Project:
    """The project that holds `folder` (default: the current one), or the only one under it.

    Among several, the one whose folder is named `prefer` wins.
    """
    start = Path(folder or ".").expanduser()
    if not start.exists():
        raise UsageError(f"There is no folder {start}.", "Name a project's folder.")
    if root := enclosing_project(start):
        return open_project(root)
    below = sorted(manifest.parent for manifest in start.glob(f"*/{MANIFEST}"))
    named = [root for root in below if prefer and _folded(root.name) == _folded(prefer)]
    match named or below:
        case []:
            raise UsageError(
                f"There is no kernelgen project in or under {start.resolve()}.",
                "Name its folder, or start one: kernelgen new rmsnorm",
            )
        case [root]:
            return open_project(root)
        case several:
            raise SeveralProjects(several)


def open_project(root: Path) -> Project:
    root = root.resolve()
    ours = _Table(read_toml(root / MANIFEST).unwrap(), root / MANIFEST)
    if (found := ours.get("format", int)) != FORMAT:
        raise UsageError(
            f"{ours.path} has format {found}, and this kernelgen reads format {FORMAT}.",
            "Upgrade kernelgen." if found > FORMAT else f"Set format = {FORMAT}.",
        )
    ours.allow_only(["format", "model", "backend", "kernel"])
    backend = ours.get("backend", str).lower()
    if backend not in BACKENDS:
        raise UsageError(f"{ours.path}: unknown backend {backend!r}.", suggest(backend, BACKENDS))
    kernels = []
    for entry in ours.each("kernel", dict):
        table = _Table(entry, ours.path)
        table.allow_only(["layer", "recipe"])
        kernels.append(KernelEntry(table.get("layer", str), table.get("recipe", str).lower()))

    general = _Table(read_toml(root / "build.toml").unwrap(), root / "build.toml").table("general")
    name = general.get("name", str)
    if not PACKAGE_NAME.fullmatch(name):
        raise UsageError(
            f"{general.path}: the loader refuses the name {name!r}.",
            "Use lower-case letters, digits and hyphens, starting with a letter.",
        )
    hub = general.table("hub") if "hub" in general.values else _Table({}, general.path)
    return Project(
        root=root,
        model=ours.get("model", str),
        backend=backend,
        kernels=tuple(kernels),
        name=name,
        version=general.get("version", int),
        license=general.get("license", str),
        devices=tuple(device.strip().lower() for device in general.each("backends", str)),
        repo_id=hub.get("repo-id", str) if "repo-id" in hub.values else None,
    )


def _folded(name: str) -> str:
    return name.casefold().replace("_", "-")


@dataclass(frozen=True)
class _Table:
    """A TOML table whose errors name the file and the key."""

    values: dict[str, Any]
    path: Path

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise UsageError(f"{self.path} has no `{key}`.", "Add it: see docs/projects.md.")
        return self._typed(key, self.values[key], kind)

    def each(self, key: str, kind: type[T]) -> list[T]:
        return [self._typed(key, item, kind) for item in self.get(key, list)]

    def table(self, key: str) -> "_Table":
        return _Table(self.get(key, dict), self.path)

    def allow_only(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                raise UsageError(f"{self.path} has an unknown key `{key}`.", suggest(key, known))

    def _typed(self, key: str, value: Any, kind: type[T]) -> T:
        if type(value) is not kind:
            wanted = {str: "text in quotes", int: "a whole number", list: "a list", dict: "a table"}
            raise UsageError(f"{self.path}: `{key}` holds {value!r}.", f"Make it {wanted[kind]}.")
        return value.strip() if isinstance(value, str) else value  # type: ignore[return-value]
