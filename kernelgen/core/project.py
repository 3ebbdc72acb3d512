"""A project on disk: finding it, and reading `kernelgen.toml` and `build.toml`."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from .card import runs_own_code
from .commands import command
from .errors import KernelgenError, SeveralProjects, UsageError, suggest
from .files import decoded, undo_killed_write
from .generator import FIRST_VERSION, fixes_since
from .toml_table import TomlTable

log = logging.getLogger(__name__)

FORMAT = 2
MANIFEST = "kernelgen.toml"
MODEL_CONFIG = "model-config.json"
BACKENDS = ("triton", "cuda")
PACKAGE_NAME = re.compile(r"[a-z][-a-z0-9]*[a-z0-9]")
_CONFLICT_MARK = re.compile(r"^(<{7}|>{7})( |$)", re.M)

StrPath = str | PathLike[str]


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
    def has_model(self) -> bool:
        """False if `--from` wrote it. `model` is then the name of a class or a function."""
        return not any("from" in kernel.request for kernel in self.kernels)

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

    @property
    def has_own_code(self) -> bool:
        """Whether it is for a model's own code, found without running that."""
        if not (self.card.is_file() and self.model_config.is_file()):
            return False
        return '"auto_map"' in read_text(self.model_config) and runs_own_code(read_text(self.card))

    @property
    def model_options(self) -> tuple[str, ...]:
        """What a command needs, to load its model. A Hub repo's code is `repo--file.Class`."""
        if not self.has_own_code:
            return ()
        is_on_the_hub = re.search(r'"Auto\w+": "[^"]+--', read_text(self.model_config))
        return (*(() if is_on_the_hub else ("--model", "MODEL_FOLDER")), "--trust-remote-code")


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
            "kernelgen %s wrote %s. `%s` fixes wrong results in %s.",
            project.generator,
            project.name,
            command("update", project.root, *project.model_options),
            "; ".join(fixes),
        )


def read_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(read_text(path))
    except TOMLKitError as error:
        raise UsageError(f"{path} isn't valid TOML: {error}", "Fix that line.") from None


def read_table(path: Path) -> TomlTable:
    return TomlTable(read_toml(path).unwrap(), path)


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
    undo_killed_write(root)
    if is_builders_project(root):
        return _from_build_toml(root)
    ours = read_table(root / MANIFEST)
    if (found := ours.get("format", int)) not in range(1, FORMAT + 1):
        raise UsageError(
            f"{ours.file} has format {found}, and this kernelgen reads formats 1 to {FORMAT}.",
            "Upgrade kernelgen." if found > FORMAT else "Restore that line.",
        )
    ours.allow_only(["format", "model", "backend", "generator", "description", "author", "kernel"])
    generator = FIRST_VERSION if found == 1 else ours.get("generator", str)
    if not re.fullmatch(r"\d+\.\d+\.\d+", generator, re.ASCII):
        raise UsageError(f"{ours.file}: {generator!r} isn't a version.", "Restore that line.")
    backend = ours.get("backend", str).lower()
    if backend not in BACKENDS:
        raise UsageError(f"{ours.file}: unknown backend {backend!r}.", suggest(backend, BACKENDS))
    kernels = []
    for entry in ours.each("kernel", dict):
        table = TomlTable(entry, ours.file)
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
    tables = read_table(root / "build.toml")
    general = tables.table("general")
    name = general.get("name", str)
    if not PACKAGE_NAME.fullmatch(name):
        raise UsageError(
            f"{general.file}: the loader refuses the name {name!r}.",
            "Use lower-case letters, digits and hyphens, starting with a letter.",
        )
    return Project(
        root=root,
        model="",
        backend="cuda" if "torch" in tables.values else "triton",
        kernels=(),
        name=name,
        version=general.get("version", int),
        license=general.get("license", str),
        devices=tuple(device.lower() for device in general.each("backends", str)),
        repo_id=general.table("hub").text("repo-id"),
        generated=False,
    )


def _folded(name: str) -> str:
    return name.casefold().replace("_", "-")
