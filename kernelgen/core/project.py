"""A project on disk: finding it, and reading `kernelgen.toml` and `build.toml`."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from tomlkit.exceptions import TOMLKitError

from .errors import KernelgenError, SeveralProjects, UsageError, suggest
from .files import decoded
from .generator import FIRST_VERSION, fixes_since

log = logging.getLogger(__name__)

FORMAT = 2
MANIFEST = "kernelgen.toml"
MODEL_CONFIG = "model-config.json"
BACKENDS = ("triton", "cuda")
PACKAGE_NAME = re.compile(r"[a-z][-a-z0-9]*[a-z0-9]")
_CONFLICT_MARK = re.compile(r"^(<{7}|>{7})( |$)", re.M)

StrPath = str | PathLike[str]
T = TypeVar("T")


@dataclass(frozen=True)
class KernelEntry:
    """One kernel of a project: its class in `layers.py`, and what it was written from."""

    layer: str
    recipe: str
    # The fields of the planner's `Request` that differ from their defaults. Not in format 1.
    request: Mapping[str, Any] = field(default_factory=dict, hash=False)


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
    # From kernelgen.toml, since format 2.
    generator: str = FIRST_VERSION  # the version of kernelgen that last wrote the project
    description: str = ""
    author: str = ""
    # False for a kernel-builder project with no kernelgen.toml. It names no model and no kernels.
    generated: bool = True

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
    """Read a file that people edit, dropping any BOM and turning CRLF into LF."""
    try:
        text = decoded(path.read_bytes(), path)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing.", "Restore it.") from None
    refuse_conflict_marks(text, path)
    return text


def refuse_conflict_marks(text: str, path: Path) -> None:
    if mark := _CONFLICT_MARK.search(text):
        line = text.count("\n", 0, mark.start()) + 1
        raise KernelgenError(
            f"{path}:{line} has a merge conflict that isn't resolved.",
            "Keep the lines that you want, and delete the <<<<<<<, ======= and >>>>>>> marks.",
        )


def require_text(value: str, what: str) -> None:
    """Python passes on bytes that aren't UTF-8 as surrogates, which no file of ours can hold."""
    if re.search("[\0\ud800-\udfff]", value):
        raise UsageError(f"{what} isn't UTF-8 text: {value!a}.", "Change it to plain text.")


def warn_of_fixes(project: Project) -> None:
    if project.generated and (fixes := fixes_since(project.generator)):
        log.warning(
            "kernelgen %s wrote %s. `kernelgen update` fixes wrong results in %s.",
            project.generator,
            project.name,
            "; ".join(fixes),
        )


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(read_text(path))
    except TOMLKitError as error:
        raise UsageError(f"{path} isn't valid TOML: {error}", "Fix that line.") from None


def is_builders_project(folder: Path) -> bool:
    """Whether `folder` has kernel-builder's layout, and nothing that only kernelgen writes."""
    ours = any((folder / name).exists() for name in (MANIFEST, MODEL_CONFIG))
    return not ours and (folder / "build.toml").is_file() and (folder / "torch-ext").is_dir()


def enclosing_project(folder: Path, *, any_author: bool = False) -> Path | None:
    """The root of the project that holds `folder`."""
    folder = folder.resolve()
    for root in (folder, *folder.parents):
        if (root / MANIFEST).is_file() or (any_author and is_builders_project(root)):
            return root
    return None


def find_project(
    folder: StrPath | None = None, *, prefer: str | None = None, any_author: bool = False
) -> Project:
    """The project that holds `folder` (default: the current one), or the only one under it.

    Among several, the one whose folder is named `prefer` wins, and then kernelgen's own.
    `any_author` takes a kernel-builder project too.
    """
    start = Path(folder or ".").expanduser()
    if not start.exists():
        raise UsageError(f"There is no folder {start}.", "Name a project's folder.")
    if root := enclosing_project(start, any_author=any_author):
        return open_project(root)
    below = sorted(manifest.parent for manifest in start.glob(f"*/{MANIFEST}"))
    others = sorted(filter(is_builders_project, start.glob("*/"))) if any_author else []
    named = [root for root in below + others if prefer and _folded(root.name) == _folded(prefer)]
    match named or below or others:
        case [] if theirs := enclosing_project(start, any_author=True):
            raise UsageError(
                f"{theirs} is a kernel-builder project, which kernelgen didn't write.",
                "`build`, `check`, `bench` and `push` take it.",
            )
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
    require_text(str(root), "The project's path")
    if is_builders_project(root):
        return _from_build_toml(root)
    ours = _Table(read_toml(root / MANIFEST).unwrap(), root / MANIFEST)
    if (found := ours.get("format", int)) not in range(1, FORMAT + 1):
        raise UsageError(
            f"{ours.path} has format {found}, and this kernelgen reads formats 1 to {FORMAT}.",
            "Upgrade kernelgen." if found > FORMAT else "Restore that line.",
        )
    ours.allow_only(["format", "model", "backend", "generator", "description", "author", "kernel"])
    generator = FIRST_VERSION if found == 1 else ours.get("generator", str)
    if not re.fullmatch(r"\d+\.\d+\.\d+", generator, re.ASCII):
        raise UsageError(f"{ours.path}: {generator!r} isn't a version.", "Restore that line.")
    backend = ours.get("backend", str).lower()
    if backend not in BACKENDS:
        raise UsageError(f"{ours.path}: unknown backend {backend!r}.", suggest(backend, BACKENDS))
    kernels = []
    for entry in ours.each("kernel", dict):
        table = _Table(entry, ours.path)
        table.allow_only(["layer", "recipe", "request"])
        layer, recipe = table.get("layer", str), table.get("recipe", str).lower()
        kernels.append(KernelEntry(layer, recipe, table.optional("request", dict)))

    return replace(
        _from_build_toml(root),
        model=ours.get("model", str),
        backend=backend,
        kernels=tuple(kernels),
        generator=generator,
        description=ours.optional("description", str),
        author=ours.optional("author", str),
        generated=True,
    )


def _from_build_toml(root: Path) -> Project:
    tables = _Table(read_toml(root / "build.toml").unwrap(), root / "build.toml")
    general = tables.table("general")
    name = general.get("name", str)
    if not PACKAGE_NAME.fullmatch(name):
        raise UsageError(
            f"{general.path}: the loader refuses the name {name!r}.",
            "Use lower-case letters, digits and hyphens, starting with a letter.",
        )
    hub = general.table("hub") if "hub" in general.values else _Table({}, general.path)
    return Project(
        root=root,
        model="",
        backend="cuda" if "torch" in tables.values else "triton",
        kernels=(),
        name=name,
        version=general.get("version", int),
        license=general.get("license", str),
        devices=tuple(device.strip().lower() for device in general.each("backends", str)),
        repo_id=hub.get("repo-id", str) if "repo-id" in hub.values else None,
        generated=False,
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

    def optional(self, key: str, kind: type[T]) -> T:
        return self.get(key, kind) if key in self.values else kind()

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
