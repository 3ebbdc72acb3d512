"""Where a kernel goes, and writing it there so that nothing is lost or left half done."""

import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..builder.store import write_tree
from ..errors import UsageError, suggest
from ..project import BACKENDS, MANIFEST, Project, StrPath, enclosing_project, open_project

_IMPORTED_BY_TESTS = {"accuracy", "kernels", "numpy", "pytest", "torch", "transformers", "triton"}


@dataclass(frozen=True)
class Written:
    root: Path
    layers: tuple[str, ...]  # the kernels that were written
    created: tuple[str, ...]  # files, from the root
    changed: tuple[str, ...]
    dry_run: bool


@dataclass(frozen=True)
class Options:
    """What `new`, `fuse` and `optimize` all take."""

    model: StrPath | None = None
    backend: str | None = None
    description: str = ""
    author: str = ""
    license: str = "Apache-2.0"
    template: StrPath | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Destination:
    root: Path | None  # None until a kernel gives the project its name
    name: str | None
    project: Project | None  # the one that is there already
    backend: str
    options: Options

    def named(self, name: str) -> "Destination":
        if self.name and self.root:
            return self
        _refuse_a_modules_name(name)
        root = self.root or Path(name).resolve()
        if self.root is None:
            _refuse_if_in_the_way(root)
        return replace(self, root=root, name=name)


def find_destination(out: StrPath | None, name: str | None, options: Options) -> Destination:
    """`out`; or else the project that holds the current folder; or else `./name`."""
    backend = options.backend.strip().lower() if options.backend else None
    if backend and backend not in BACKENDS:
        raise UsageError(f"There is no back end {backend!r}.", suggest(backend, BACKENDS))
    if not re.fullmatch(r"[\w.+()-]+( [\w.+()-]+)*", options.license.strip(), re.ASCII):
        raise UsageError(f"{options.license!r} is no licence id.", "Use one like MIT.")

    root = Path(out).expanduser().resolve() if out else enclosing_project(Path())
    if root and (root / MANIFEST).is_file():
        project = open_project(root)
        if backend not in (None, project.backend):
            raise UsageError(
                f"{project.name} is a {project.backend} project, and a project has one back end.",
                "Leave out --backend, or start another project with --out.",
            )
        if replace(options, model=None, backend=None, trust_remote_code=False) != Options():
            raise UsageError(
                f"{project.name} exists, so it has its description, author, licence and template.",
                "Leave those options out, and edit CARD.md or build.toml instead.",
            )
        return Destination(root, project.name, project, project.backend, options)
    if root:
        _refuse_if_in_the_way(root)
    destination = Destination(root, None, None, backend or "triton", options)
    return destination.named(name) if name else destination


def write_files(root: Path, files: Mapping[str, bytes], replacing: set[str]) -> None:
    """All of `files`, or none of them. Only those in `replacing` may exist."""
    refuse_collisions(root, files, replacing)
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    with tempfile.TemporaryDirectory(dir=existing, prefix=".kernelgen-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        write_tree(new, files)
        write_tree(old, {name: (root / name).read_bytes() for name in replacing & files.keys()})
        with ExitStack() as undo:
            for name in files:
                target = root / name
                for folder in [p for p in reversed(target.parents) if not p.exists()]:
                    folder.mkdir()
                    undo.callback(folder.rmdir)
                (new / name).replace(target)
                if name in replacing:
                    undo.callback((old / name).replace, target)
                else:
                    undo.callback(target.unlink)
            undo.pop_all()


def refuse_collisions(root: Path, files: Mapping[str, bytes], replacing: set[str]) -> None:
    wanted = [root / name for name in files if name not in replacing]
    blocking = {path for path in wanted if path.exists()}
    blocking |= {parent for path in wanted for parent in path.parents if parent.is_file()}
    if blocking:
        raise UsageError(
            f"These are in the way: {', '.join(map(str, sorted(blocking)))}.",
            "Move them, or choose another folder with --out.",
        )


def _refuse_a_modules_name(name: str) -> None:
    """A project's tests import it by its name."""
    if (module := name.replace("-", "_")) in sys.stdlib_module_names | _IMPORTED_BY_TESTS:
        raise UsageError(
            f"A project named {name} would clash with the Python module {module}.",
            f"Choose another name, such as my-{name}.",
        )


def _refuse_if_in_the_way(root: Path) -> None:
    """Hidden entries don't count, so a fresh git clone will do."""
    if (root / MANIFEST).is_file():
        fix = f"To add a kernel to it, pass --out {root.name}; for a new one, another folder."
        raise UsageError(f"There is a project at {root} already.", fix)
    if root.is_file() or any(root.glob("[!.]*")):
        raise UsageError(
            f"{root} is in the way: it exists, and is neither empty nor a project.",
            "Move it, or choose another folder with --out.",
        )
