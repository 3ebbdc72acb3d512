"""Choosing the folder for a kernel: a new project, or an existing one."""

import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import UsageError, suggest
from ..core.files import undo_killed_write
from ..core.project import (
    BACKENDS,
    MANIFEST,
    Project,
    StrPath,
    enclosing_project,
    open_project,
    require_text,
)

_IMPORTED_BY_TESTS = {"accuracy", "kernels", "numpy", "pytest", "torch", "transformers", "triton"}


@dataclass(frozen=True)
class Written:
    root: Path
    layers: tuple[str, ...]  # the kernels that were written
    created: tuple[str, ...]  # files, from the root
    changed: tuple[str, ...]
    dry_run: bool
    removed: tuple[str, ...] = ()  # by the update that an older project gets first
    model_options: tuple[str, ...] = ()  # what a command on the project needs, to load its model


@dataclass(frozen=True)
class ProjectOptions:
    """The options that `new`, `fuse` and `optimize` share."""

    model: StrPath | None = None
    backend: str | None = None
    description: str = ""
    author: str = ""
    license: str = "Apache-2.0"
    template: StrPath | None = None
    trust_remote_code: bool = False
    inputs: StrPath | None = None


@dataclass(frozen=True)
class Destination:
    root: Path | None  # None until a kernel gives the project its name
    name: str | None
    project: Project | None  # set when the kernel is added to an existing project
    backend: str
    options: ProjectOptions

    def named(self, name: str) -> "Destination":
        if self.name and self.root:
            return self
        _refuse_a_modules_name(name)
        root = self.root or Path(name).resolve()
        if self.root is None:
            _refuse_if_in_the_way(root)
        return replace(self, root=root, name=name)


def find_destination(out: StrPath | None, name: str | None, options: ProjectOptions) -> Destination:
    """Use `out` if given, then the project that holds the current folder, then `./name`."""
    backend = options.backend.strip().lower() if options.backend else None
    if backend and backend not in BACKENDS:
        raise UsageError(f"There is no back end {backend!r}.", suggest(backend, BACKENDS))
    if not re.fullmatch(r"[\w.+()-]+( [\w.+()-]+)*", options.license.strip(), re.ASCII):
        raise UsageError(f"{options.license!r} isn't a licence id.", "Use an SPDX id, such as MIT.")

    root = Path(out).expanduser().resolve() if out else enclosing_project(Path())
    require_text(str(root or Path.cwd()), "The project's path")
    if root:
        undo_killed_write(root)
    if root and (root / MANIFEST).is_file():
        project = open_project(root)
        if backend not in (None, project.backend):
            raise UsageError(
                f"{project.name} is a {project.backend} project, and a project has one back end.",
                "Leave out --backend, or start another project with --out.",
            )
        if options.inputs:
            raise UsageError(
                f"{project.name} exists already, so --inputs can't change what it is proved on.",
                "Copy the file into the project as example-inputs.safetensors.",
            )
        if replace(options, model=None, backend=None, trust_remote_code=False) != ProjectOptions():
            raise UsageError(
                f"{project.name} already has its description, author, licence and template.",
                "Leave those options out, and edit CARD.md or build.toml instead.",
            )
        return Destination(root, project.name, project, project.backend, options)
    if root:
        _refuse_if_in_the_way(root)
    destination = Destination(root, None, None, backend or "triton", options)
    return destination.named(name) if name else destination


def _refuse_a_modules_name(name: str) -> None:
    """A project's tests import it by name, so it must not shadow another module."""
    if (module := name.replace("-", "_")) in sys.stdlib_module_names | _IMPORTED_BY_TESTS:
        raise UsageError(
            f"A project named {name} would clash with the Python module {module}.",
            f"Choose another name, such as my-{name}.",
        )


def _refuse_if_in_the_way(root: Path) -> None:
    """Hidden files are ignored, so that a project can be written into a fresh git clone."""
    undo_killed_write(root)
    if (root / MANIFEST).is_file():
        fix = f"To add a kernel to it, pass --out {root.name}; for a new one, another folder."
        raise UsageError(f"There is a project at {root} already.", fix)
    if root.is_file() or any(root.glob("[!.]*")):
        raise UsageError(
            f"{root} is in the way: it exists, and is neither empty nor a project.",
            "Move it, or choose another folder with --out.",
        )
