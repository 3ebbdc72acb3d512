"""Comparing a release with what is on the Hub, to refuse early and not after the slow check."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from ..compat.kernels import drops_gpus, hides
from ..core.errors import UsageError
from ..hub.names import branch_of, metadata_path, variants_among, versions_among
from ..hub.remote import Commit, Remote
from .compatibility import additions, breaks
from .interface import Interface, Reader, Unreadable, read_interface
from .release import Release, archs_of, sources_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PushOptions:
    private: bool = False
    dry_run: bool = False
    create_pr: bool = False
    overwrite_readme: bool = False


@dataclass(frozen=True)
class Preflight:
    remote: Remote
    release: Release
    options: PushOptions
    base: Commit  # the version's head when it was read; the push must go on top of it
    # The published variants that the release doesn't build.
    kept: tuple[str, ...]
    removed: tuple[str, ...]


def preflight(remote: Remote, release: Release, options: PushOptions) -> Preflight:
    """Compare `release` with its version on the Hub. Writes nothing and runs nothing."""
    require_privacy(remote, options)
    remote.validate_card(release.card)
    branches, branch = remote.branches(), branch_of(release.version)
    if options.create_pr and branch not in branches:
        raise UsageError(
            f"{remote.repo_id} has no {branch}, and a pull request needs a version that exists.",
            "Push without --create-pr, or ask the repo's owner to.",
        )
    base = remote.commit_at(branches.get(branch))
    published = {
        variant: sources_of(remote.read(base, metadata_path(variant)))
        for variant in variants_among(base.files)
    }
    others = [variant for variant in published if variant not in release.variants]
    stale = [variant for variant in others if published[variant] != release.sources]
    removed = [old for old in stale if any(hides(old, new) for new in release.variants)]
    kept = [variant for variant in others if variant not in removed]
    found = Preflight(remote, release, options, base, tuple(kept), tuple(removed))

    # A variant whose metadata can't be read doesn't load, so changing it breaks nobody.
    changing = [name for name in published if published[name] not in (None, release.sources)]
    if problems := dict.fromkeys([*_incompatibilities(found, changing), *_lost_gpus(found)]):
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UsageError(
            f"This build would break the users of {remote.repo_id} {branch}:{listed}",
            f"Publish it as a new version: --version {versions_among(branches)[-1] + 1}",
        )
    for variant in stale:
        if variant in removed:
            log.warning("%s is stale and would hide this build: the push removes it.", variant)
        else:
            log.warning("%s is from other sources and hides nothing: it stays as it is.", variant)
    return found


def require_privacy(remote: Remote, options: PushOptions) -> None:
    if options.private and remote.exists and not remote.private:
        raise UsageError(
            f"{remote.repo_id} is already public, so nothing was uploaded.",
            f"Make it private at {remote.url}/settings, or push without --private.",
        )


def _lost_gpus(found: Preflight) -> Iterator[str]:
    """The loader raises on a GPU that its variant lacks, and never tries another variant."""
    for variant in found.release.variants:
        path = metadata_path(variant)
        old, new = (
            archs_of(found.remote.read(found.base, path)),
            archs_of(found.release.files[path]),
        )
        if old and drops_gpus(old, new):
            yield f"{variant} serves the GPUs {', '.join(old)}, and this build {', '.join(new)}"


def _incompatibilities(found: Preflight, variants: list[str]) -> Iterator[str]:
    if not variants:
        return

    def interface(variant: str, read: Reader) -> Interface:
        return read_interface(lambda path: read(f"build/{variant}/{path}"))

    release = found.release
    try:
        new = interface(release.variants[0], release.files.get)
    except Unreadable as reason:
        yield f"this build can't be compared: {reason}"
        return
    for variant in variants:
        try:
            old = interface(variant, lambda path: found.remote.read(found.base, path))
        except Unreadable as reason:
            yield f"{variant} can't be compared: {reason}"
            continue
        yield from breaks(old, new)
        if variant in found.kept and (names := additions(old, new)):
            yield f"{variant} isn't rebuilt, so it would lack {', '.join(names)}"
