"""Putting a checked release on the Hub, without ever leaving its version unloadable."""

import logging
import secrets
from dataclasses import dataclass
from pathlib import PurePosixPath
from textwrap import indent
from typing import Literal

from ..checks.report import Report
from ..core.card import find_snippet, plain_snippets
from ..core.errors import KernelgenError
from ..hub.failures import Conflict, HubError
from ..hub.names import MAIN, README, branch_of, variant_of, versions_among
from ..hub.remote import Changes, Commit, Remote
from .preflight import Preflight, require_privacy
from .readme import was_edited, write_readme
from .release import BENCHMARKS

log = logging.getLogger(__name__)

Status = Literal["published", "unchanged", "pull-request", "dry-run"]
MainReadme = Literal["updated", "unchanged", "kept"]


@dataclass(frozen=True)
class Push:
    """What a push did, or in a dry run would do."""

    status: Status
    repo_id: str
    version: int
    url: str  # of the version, or of the pull request
    commit: str | None  # the version's head afterwards
    # Files on the version's branch.
    added: tuple[str, ...]
    changed: tuple[str, ...]
    deleted: tuple[str, ...]
    # Variants built elsewhere.
    kept_variants: tuple[str, ...]
    removed_variants: tuple[str, ...]
    main_readme: MainReadme
    snippet: str | None


def publish(found: Preflight, report: Report) -> Push:
    """Publish `found.release`, if `report`, the result of its check, has no failure."""
    remote, release, options = found.remote, found.release, found.options
    branch = branch_of(release.version)
    _require_passed(report)
    if not (remote.exists or options.dry_run):
        log.info("Creating %s", remote.repo_id)
        remote.create(private=options.private)
        require_privacy(remote, options)
    branches = remote.branches()
    if branches.get(branch) != found.base.sha:
        raise Conflict(remote.repo_id, branch)

    published = remote.read(found.base, README)
    readme = write_readme(release, report, remote.repo_id, published)
    if was_edited(published):
        log.warning(
            "The README on %s was edited on the Hub. The push replaces it, because the mapping is "
            "read from there; the edited text stays at %s",
            branch,
            f"{remote.url}/blob/{found.base.sha}/{README}",
        )
    parent = found.base if found.base.sha else remote.commit_at(branches.get(MAIN))
    changes = _changes(found, parent, readme)
    message = f"Publish {branch} from sources {release.sources}"

    head, url = found.base, f"{remote.url}/tree/{branch}"
    status: Status = "published" if changes else "unchanged"
    if options.dry_run:
        status = "dry-run"
    elif changes and options.create_pr:
        status, url = "pull-request", remote.propose(branch, parent, changes, message)
    elif changes and found.base.sha:
        log.info("Updating %s of %s", branch, remote.repo_id)
        head = remote.commit(branch, parent, changes, message)
    elif changes:
        log.info("Uploading %s of %s", branch, remote.repo_id)
        head = _start_version(remote, branch, parent, changes, message)

    main_readme: MainReadme = "kept"
    if not options.create_pr:
        main_readme = _show_on_main(found, head, readme)
        if not options.dry_run:
            _delete_staging_branches(remote, branch)
    return Push(
        status=status,
        repo_id=remote.repo_id,
        version=release.version,
        url=url,
        commit=head.sha,
        added=tuple(path for path in changes.writes if path not in found.base.files),
        changed=tuple(path for path in changes.writes if path in found.base.files),
        deleted=tuple(path for path in changes.deletes if path in found.base.files),
        kept_variants=found.kept,
        removed_variants=found.removed,
        main_readme=main_readme,
        snippet=find_snippet(text := readme.decode()) or "\n".join(plain_snippets(text)) or None,
    )


def _require_passed(report: Report) -> None:
    if failed := report.with_status("failed"):
        listed = indent("\n".join(f"{result.name}: {result.detail}" for result in failed), "  ")
        raise KernelgenError(
            f"Nothing was uploaded, because the check failed:\n{listed}",
            "Fix that, then push again.",
        )


def _changes(found: Preflight, parent: Commit, readme: bytes) -> Changes:
    files = {**found.release.files, README: readme}

    def is_stale(path: str) -> bool:
        if variant := variant_of(path):
            return variant not in found.kept
        return path.count("/") == 1 and PurePosixPath(path).match(BENCHMARKS)

    return Changes(
        writes={path: files[path] for path in sorted(files) if not parent.holds(path, files[path])},
        deletes=tuple(path for path in parent.files if path not in files and is_stale(path)),
    )


def _start_version(
    remote: Remote, branch: str, parent: Commit, changes: Changes, message: str
) -> Commit:
    """Commit to a staging branch first: users load a version as soon as its branch exists."""
    staging = _staging_prefix(branch) + secrets.token_hex(4)
    remote.create_branch(staging, parent)
    try:
        staged = remote.commit(staging, parent, changes, message)
        remote.create_branch(branch, staged)
    except Conflict as error:
        _delete_staging_branches(remote, branch)
        raise Conflict(remote.repo_id, branch) from error
    return staged


def _staging_prefix(branch: str) -> str:
    return f"kernelgen-staging-{branch}-"


def _delete_staging_branches(remote: Remote, branch: str) -> None:
    """Delete ours, and any left by interrupted pushes. They are useless once `branch` exists."""
    try:
        for name in remote.branches():
            if name.startswith(_staging_prefix(branch)):
                remote.delete_branch(name)
    except HubError as error:
        log.warning("%s The next push removes any staging branch that is left.", error.message)


def _show_on_main(found: Preflight, head: Commit, readme: bytes, tries: int = 3) -> MainReadme:
    """Put the card on the repo's front page, unless a newer card or a hand edit is there."""
    remote, version = found.remote, found.release.version
    branches = remote.branches()
    newer = [other for other in versions_among(branches) if other > version]
    if newer or branches.get(branch_of(version)) != head.sha:
        return "kept"
    main = remote.commit_at(branches.get(MAIN))
    if main.holds(README, readme):
        return "unchanged"
    if not found.options.overwrite_readme and was_edited(remote.read(main, README)):
        log.warning(
            "The README on main was edited on the Hub, so it stays as it is. Copy what you want "
            "of it into CARD.md, then push with --overwrite-readme."
        )
        return "kept"
    if not found.options.dry_run:
        try:
            remote.commit(MAIN, main, Changes({README: readme}), f"Show the card of v{version}")
        except Conflict:
            if tries == 1:
                raise
            return _show_on_main(found, head, readme, tries - 1)
    return "updated"
