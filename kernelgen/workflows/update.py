"""`update`: merge today's templates into a project, prove the result, and write it."""

import difflib
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.commands import command
from ..core.errors import KernelgenError, Refused
from ..core.files import Files, changes_between, decoded, refuse_unsafe_changes, write_files
from ..core.lock import LOCK
from ..core.origin import ORIGINAL
from ..core.project import MANIFEST, Project, StrPath, find_project
from ..plan.facts import Facts, facts_of
from ..publishing.compatibility import breaks
from ..publishing.interface import Unreadable, read_interface
from ..render.python import undefined_names
from ..scaffold.proving import find_fault
from ..updating import UpdatePlan, plan_update, read_project

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Updated:
    root: Path
    created: tuple[str, ...]  # files, from the root
    changed: tuple[str, ...]
    moved: Mapping[str, str]  # from the old path to the new
    removed: tuple[str, ...]
    kept: tuple[str, ...]  # the owner's version, of a file that has changed or is gone
    conflicts: tuple[str, ...]  # files that now have conflict marks
    diff: str
    # The next two are only known when there is no conflict.
    fault: str | None  # what goes wrong on the twin
    breaks: tuple[str, ...]  # what would break for users of the package as it was
    dry_run: bool
    model_options: tuple[str, ...] = ()  # what a command on the project needs, to load its model

    @property
    def ok(self) -> bool:
        return not self.conflicts and self.fault is None

    @property
    def same_version(self) -> bool:
        """Whether the result can be pushed to the version that the project had."""
        return self.ok and not self.breaks


def update(
    project: StrPath | None = None,
    *,
    model: str | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
) -> Updated:
    """Bring a project up to this kernelgen and this Transformers, keeping its owner's edits.

    Where an edit conflicts, the file gets git's conflict marks and the result isn't `ok`.
    `model` is the folder of the project's model, if that has code of its own there.
    """
    found = find_project(project)
    files = read_project(found)
    facts = facts_of(found, model, trust_remote_code=trust_remote_code)
    log.info("Comparing %s with today's templates", found.name)
    plan = plan_update(found, files, facts)
    before, merged = plan.read, plan.merged

    fault = None if merged.conflicts else _prove(found, plan, facts)
    previous = _previous_interface(found, plan)
    broken = () if merged.conflicts or fault else tuple(_breaks(found, previous, merged.files))
    if _changes_sources(found, plan):
        # The run that follows a resolved conflict needs this for its verdict.
        is_settled = not (merged.conflicts or fault or broken)
        plan = plan.with_lock(replace(plan.lock, previous={} if is_settled else previous))
    after = plan.merged.files
    changes = changes_between(before, after)
    (refuse_unsafe_changes if dry_run else write_files)(found.root, changes, before)
    return Updated(
        found.root,
        created=tuple(sorted(after.keys() - before.keys() - {*merged.moved.values()})),
        changed=tuple(sorted(changes.keys() & before.keys() & after.keys())),
        moved=merged.moved,
        removed=tuple(sorted(before.keys() - after.keys() - merged.moved.keys())),
        kept=merged.kept,
        conflicts=merged.conflicts,
        diff="".join(_diff(before, after, merged.moved)),
        fault=fault,
        breaks=broken,
        dry_run=dry_run,
        model_options=facts.source.options,
    )


def _prove(project: Project, plan: UpdatePlan, facts: Facts) -> str | None:
    """A fault that comes from the owner's edits is returned. One of ours stops the update."""
    log.info("Trying the result on %s", facts.trial)
    files = plan.merged.files
    try:
        fault = find_fault(files, facts) or next(_lost_names(plan), None)
    except KernelgenError as error:
        fault = error.message
    originals = {name: files[name] for name in files if name.startswith(f"{ORIGINAL}/")}
    unedited = {**plan.lock.base, **originals, MANIFEST: files[MANIFEST]}
    if fault and (ours := find_fault(unedited, facts)):
        raise Refused(
            f"Today's templates don't reproduce {facts.model_type}: {ours}. Nothing was updated.",
            "See whether the project is right as it is: "
            + command("check", project.root, *facts.source.options),
        )
    return fault


def _lost_names(plan: UpdatePlan) -> Iterator[str]:
    """Lines can merge cleanly and still use a name that is gone, in code that the twin skips."""
    origins = {new: old for old, new in plan.merged.moved.items()}
    for name, content in plan.merged.files.items():
        before = plan.read.get(origins.get(name, name), content)
        if name.endswith(".py") and content not in (before, plan.lock.base.get(name)):
            lost = undefined_names(decoded(content)) - undefined_names(decoded(before))
            yield from (
                f"{name} uses `{word}`, which is no longer defined" for word in sorted(lost)
            )


def _changes_sources(project: Project, plan: UpdatePlan) -> bool:
    changes = changes_between(plan.read, plan.merged.files)
    return any(name.startswith(f"torch-ext/{project.module}/") for name in changes)


def _previous_interface(project: Project, plan: UpdatePlan) -> Files:
    """The files that hold the package's interface as it was, named as in `Lock.previous`."""
    version = f"v{project.version}/"
    if not _changes_sources(project, plan) and f"{version}__init__.py" in plan.lock.previous:
        return plan.lock.previous
    files: dict[str, bytes] = {}

    def read(name: str) -> bytes | None:
        if (content := plan.read.get(f"torch-ext/{project.module}/{name}")) is not None:
            files[version + name] = content
        return content

    with suppress(Unreadable):  # `_breaks` reports it
        read_interface(read)
    return files


def _breaks(project: Project, previous: Files, files: Files) -> Iterator[str]:
    try:
        yield from breaks(
            read_interface(lambda name: previous.get(f"v{project.version}/{name}")),
            read_interface(lambda name: files.get(f"torch-ext/{project.module}/{name}")),
        )
    except Unreadable as reason:
        yield f"its interface can't be compared, as {reason}"


def _diff(before: Files, after: Files, moved: Mapping[str, str]) -> Iterator[str]:
    for old in sorted({*before, *after} - {*moved.values(), LOCK}):
        new = moved.get(old, old)
        if before.get(old) == after.get(new) and old == new:
            continue
        old_lines, new_lines = (
            [f"{line.decode(errors='replace')}\n" for line in content.splitlines()]
            for content in (before.get(old, b""), after.get(new, b""))
        )
        old_name = f"a/{old}" if old in before else "/dev/null"
        new_name = f"b/{new}" if new in after else "/dev/null"
        yield from difflib.unified_diff(old_lines, new_lines, old_name, new_name)
