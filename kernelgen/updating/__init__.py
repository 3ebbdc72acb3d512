"""Bringing a project's files up to today's templates, in memory."""

from contextlib import suppress
from dataclasses import dataclass, replace

from packaging.version import Version

from ..core.card import read_uses
from ..core.errors import UsageError
from ..core.files import Files, decoded, encoded, read_tree
from ..core.generator import FIRST_VERSION, VERSION
from ..core.lock import LOCK, Lock, parse_lock
from ..core.origin import ORIGINAL
from ..core.project import MANIFEST, Project, read_text, refuse_conflict_marks
from ..plan.facts import Facts
from ..plan.own_code import WRITTEN_FOR
from ..render import Settings
from ..render.bodies import SUPPORT, available_files, imported_files, with_their_imports
from ..render.manifest import with_generator
from . import format1
from .merge import Merged, merge_trees
from .replay import replay

_SOURCE_FOLDERS = ("torch-ext", "csrc", "tests", "benchmarks", ORIGINAL)
_SOURCE_SUFFIXES = (".py", ".pyi", ".typed", ".json", ".cu", ".cuh", ".cpp", ".h")


@dataclass(frozen=True)
class UpdatePlan:
    read: Files  # the project's files, as they were on disk
    merged: Merged  # with the new manifest and lock
    lock: Lock

    def with_lock(self, lock: Lock) -> "UpdatePlan":
        content = encoded(decoded(lock.dump()), like=self.read.get(LOCK, b""))
        return UpdatePlan(
            self.read, replace(self.merged, files={**self.merged.files, LOCK: content}), lock
        )


def read_project(project: Project) -> dict[str, bytes]:
    """The sources, and the files at the root that adding a kernel changes."""
    files = {
        f"{folder}/{name}": content
        for folder in _SOURCE_FOLDERS
        for name, content in read_tree(project.root / folder, _SOURCE_SUFFIXES).items()
    }
    if not read_uses(read_text(project.card)):
        what = "KernelConfig mapping" if project.has_model else "snippet that loads a kernel"
        raise UsageError(f"{project.card} has no {what}.", "Restore it.")
    for name in (MANIFEST, LOCK, "build.toml", "CARD.md", "README.md"):
        if (project.root / name).is_file():
            files[name] = (project.root / name).read_bytes()
    return files


def read_lock(project: Project, files: Files) -> Lock | None:
    if Version(project.generator) > Version(VERSION):
        raise UsageError(
            f"kernelgen {project.generator} wrote {project.name}, and this is {VERSION}.",
            "Upgrade kernelgen.",
        )
    if project.generator == FIRST_VERSION or LOCK not in files:
        return None
    return parse_lock(files[LOCK])


def is_current(project: Project, lock: Lock | None) -> bool:
    """Whether today's ops fit the project's support files, and the lock has the same kernels."""
    if lock is None or project.generator != VERSION:
        return False
    package = Settings.of(project).package
    today = {f"{package}/{n}": t.encode() for n, t in available_files({}, project.backend).items()}
    del today[f"{package}/{WRITTEN_FOR}"]  # it depends on the model
    return (
        all(lock.base.get(name, content) == content for name, content in today.items())
        and f"{package}/layers.py" in lock.base
        and _mapped(lock.base) == {kernel.layer for kernel in project.kernels}
    )


def plan_update(project: Project, files: Files, facts: Facts) -> UpdatePlan:
    """`files` are those of `read_project`."""
    lock, settings, kernels = read_lock(project, files), Settings.of(project), project.kernels
    if project.generator == FIRST_VERSION:
        recovered = format1.recover(project, files, facts.source)
        lock, settings, kernels = Lock(recovered.base), recovered.settings, recovered.kernels
    elif lock is None and project.generator != VERSION:
        raise UsageError(
            f"{project.root / LOCK} is missing, so your edits can't be told from generated code.",
            f"Restore it, or run `kernelgen update` of version {project.generator} first.",
        )
    template, like = (lock.template, lock.base) if lock else ({}, files)
    replayed = replay(kernels, settings, template, facts, like, files)
    new = replayed.files
    lock = lock or Lock(new)
    new = {**_imported_by_owner(files, lock.base, settings), **new}
    if lost := (_mapped(lock.base) & _mapped(files)) - _mapped(new):
        raise UsageError(
            f"{MANIFEST} no longer has the layer, recipe and request of {', '.join(sorted(lost))}.",
            "Restore that [[kernel]]. To remove a kernel, take it out of the card's mapping too.",
        )

    read = dict(files)
    for name in {*lock.base, *new} - read.keys():
        if (project.root / name).is_file():
            read[name] = (project.root / name).read_bytes()
    yours = {name: content for name, content in read.items() if name not in (MANIFEST, LOCK)}
    for name in sorted(yours.keys() & {*lock.base, *new}):
        refuse_conflict_marks(yours[name].decode(errors="replace"), project.root / name)

    # What was derived from the owner's reference has no counterpart among the new files.
    unchanged = {name: lock.base[name] for name in lock.derived if name in lock.base}
    updated = replace(lock, base={**new, **unchanged})
    merged = merge_trees(lock.base, yours, updated.base, replayed.starters)
    # These are written after the sources, so a run that is killed midway can be repeated.
    records = {
        LOCK: files.get(LOCK, b""),
        MANIFEST: with_generator(files[MANIFEST], settings, kernels),
    }
    plan = UpdatePlan(read, replace(merged, files={**merged.files, **records}), updated)
    return plan if updated == read_lock(project, files) else plan.with_lock(updated)


def _imported_by_owner(files: Files, base: Files, settings: Settings) -> Files:
    """Today's version of each shipped file that the owner has added an import of."""
    prefix, wanted = f"{settings.package}/", set[str]()
    for name in (name for name in files if name.startswith(prefix) and name.endswith(".py")):
        path = name.removeprefix(prefix)
        with suppress(SyntaxError, ValueError, UsageError):  # the merge reports a broken file
            ours, yours = decoded(base.get(name, b"")), decoded(files[name])
            wanted |= {*imported_files(path, yours)} - {*imported_files(path, ours)}
            if path.endswith("/__init__.py") and yours != ours:  # any import from there runs it
                wanted.add(path)
    if settings.backend == "cuda":  # an op's CUDA sources come only with its recipe
        wanted = {path for path in wanted if path.startswith(f"{SUPPORT}/")}
    # A file of the owner's own may have the name of one of ours.
    wanted -= {name.removeprefix(prefix) for name in files.keys() - base.keys()}
    found = with_their_imports(wanted, available_files({}, settings.backend))
    return {prefix + path: text.encode() for path, text in found.items()}


def _mapped(files: Files) -> set[str]:
    """The kernels in the card's mapping."""
    return {use.layer for use in read_uses(decoded(files.get("CARD.md", b"")))}
