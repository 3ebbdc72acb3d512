"""`derive`: write an op's kernels again from its reference, prove them, and keep hand edits."""

import ast
import logging
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..builder.variant import read_sources
from ..compare.op import fault_in_op
from ..core.commands import command
from ..core.errors import Refused, UsageError, suggest
from ..core.files import Files, decoded, encoded, refuse_unsafe_changes
from ..core.lock import LOCK, Lock, edited_by_hand, write_derived
from ..core.project import Project, StrPath, find_project
from ..deriving.layer import in_folder
from ..deriving.op import derive_op
from ..plan.names import folded
from ..plan.probing import NoMatch
from ..render.bodies import bodies
from ..scaffold.proving import throwaway_build
from ..updating import is_current, read_lock, read_project

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Derived:
    root: Path
    written: tuple[str, ...]  # files, from the root
    kept: Mapping[str, str]  # the ops that were left alone, each with the reason
    new_arguments: tuple[str, ...]  # the ops whose calls have to be adapted
    dry_run: bool
    model_options: tuple[str, ...] = ()  # what a command on the project needs, to load its model


@dataclass(frozen=True)
class _Package:
    """A project's package, as it is on disk and as kernelgen last wrote it."""

    project: Project
    files: Files
    lock: Lock

    @property
    def folder(self) -> str:
        return f"torch-ext/{self.project.module}"

    def text(self, name: str) -> str | None:
        path = f"{self.folder}/{name}"
        return decoded(self.files[path], path) if path in self.files else None

    def last_written(self, name: str) -> str | None:
        content = {**self.lock.base, **self.lock.derived}.get(f"{self.folder}/{name}")
        return None if content is None else decoded(content)

    def is_edited(self, name: str) -> bool:
        return edited_by_hand(self.project, f"{self.folder}/{name}")

    def as_files(self, texts: Mapping[str, str]) -> Files:
        paths = {f"{self.folder}/{name}": text for name, text in texts.items()}
        return {path: encoded(text, self.files.get(path, b"")) for path, text in paths.items()}


def derive(
    project: StrPath | None = None,
    *,
    op: str | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> Derived:
    """Write the Triton kernels of a project's own ops, or of `op`, from each `reference.py`.

    A kernel that you have edited is overwritten only with `force`, and `tuning.py` never is.
    """
    found = find_project(project)
    package = _open(found)
    ops = _own_ops(package, op)
    texts: dict[str, str] = {}
    kept = {}
    for name in ops:
        # Among several ops, one whose reference is unchanged isn't what the author is asking about.
        is_meant = len(ops) == 1 or package.is_edited(f"{name}/reference.py")
        try:
            texts |= _changes(package, name, force and is_meant)
        except Refused as refusal:
            if is_meant:
                raise
            kept[name] = refusal.message.rstrip(".")

    changes = package.as_files(texts)
    for name in (name for name in ops if f"{name}/reference.py" in texts):
        log.info("Trying the kernels of %s against its reference", name)
        _prove(found, {**package.files, **changes}, name)
    if dry_run:
        refuse_unsafe_changes(found.root, changes, package.files)
    elif changes:
        write_derived(found, changes, package.files)
    return Derived(
        found.root,
        written=tuple(sorted(n for n in changes if changes[n] != package.files.get(n))),
        kept=kept,
        new_arguments=tuple(name for name in ops if _has_new_arguments(package, texts, name)),
        dry_run=dry_run,
        model_options=found.model_options,
    )


def _open(project: Project) -> _Package:
    if project.backend != "triton":
        raise UsageError(
            f"{project.name} is a {project.backend} project, and only Triton can be derived.",
            "Edit the kernel in csrc/, or start a Triton project.",
        )
    read_sources(project)  # reports a syntax error with its file and line
    files = read_project(project)
    lock = read_lock(project, files)
    if lock is None or not is_current(project, lock):
        raise UsageError(
            f"{project.name} has no {LOCK} from this kernelgen, so your edits can't be told apart.",
            f"Run this first: {command('update', project.root, *project.model_options)}",
        )
    return _Package(project, files, lock)


def _own_ops(package: _Package, typed: str | None) -> list[str]:
    """The folders whose reference has an `example()`. A recipe's has none."""
    pattern = re.compile(rf"{package.folder}/(\w+)/reference\.py")
    folders = [match[1] for path in sorted(package.files) if (match := pattern.fullmatch(path))]
    ops = [name for name in folders if "example" in _functions(package, f"{name}/reference.py")]
    if not ops:
        raise UsageError(
            "No op of this project has a reference.py with an `example()` to derive from.",
            "Add one: kernelgen new my-op --replaces CLASS",
        )
    chosen = [name for name in ops if typed is None or folded(name) == folded(typed)]
    if not chosen:
        raise UsageError(f"There is no op {typed!r} to derive.", suggest(str(typed).strip(), ops))
    return chosen


def _functions(package: _Package, name: str) -> set[str]:
    body = ast.parse(package.text(name) or "").body
    return {node.name for node in body if isinstance(node, ast.FunctionDef)}


def _changes(package: _Package, op: str, force: bool) -> dict[str, str]:
    """The files to write. The reference is among them, so that the lock records it too."""
    reference = f"{op}/reference.py"
    source = package.text(reference) or ""
    try:
        own = in_folder(op, derive_op(op, source))
    except NoMatch as reason:
        raise Refused(
            f"Can't derive a kernel from {reference}: {reason.args[0]}.",
            "Move that step to layers.py, or write this kernel by hand.",
        ) from None
    changes = {}
    for name, text in bodies(f"from . import {op}", own, "triton").items():
        if text == package.text(name):
            continue
        is_kernel = name in (f"{op}/kernel.py", f"{op}/__init__.py")
        if not package.is_edited(name) or (is_kernel and force):
            changes[name] = text
        elif is_kernel and text != package.last_written(name):
            raise Refused(
                f"You have edited {name}, and deriving it again would lose that.",
                "To overwrite it, add --force.",
            )
    return {**changes, reference: source} if changes else {}


def _prove(project: Project, files: Files, op: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fault = fault_in_op(lambda: throwaway_build(files, scratch), op)
    if fault:
        raise Refused(
            f"The kernels derived for {op} don't reproduce its reference: {fault}",
            f"Nothing in {project.name} was changed. Write the maths another way, or by hand.",
        )


def _has_new_arguments(package: _Package, texts: Mapping[str, str], op: str) -> bool:
    def arguments(source: str | None) -> list[list[str]]:
        functions = (n for n in ast.parse(source or "").body if isinstance(n, ast.FunctionDef))
        return [
            [a.arg for a in function.args.args] for function in functions if function.name == op
        ]

    name = f"{op}/__init__.py"
    return name in texts and arguments(texts[name]) != arguments(package.text(name))
