"""`kernelgen push`: build, compare, check, publish, and load the result."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import checks
from ..builder.portability import require_portable
from ..builder.variant import content_hash, read_sources
from ..core.card import Use, parse_use, read_uses, write_snippet
from ..core.errors import KernelgenError, UsageError
from ..core.project import Project, StrPath, find_project, open_project, warn_of_fixes
from ..hub.failures import LOG_IN
from ..hub.names import parse_repo_id
from ..hub.remote import Remote, has_token
from ..loading.package import Package
from .builders_card import with_rendered_card
from .confirm import confirm_loads
from .manifest import remember, require_version_branch
from .preflight import PushOptions, preflight
from .publish import Push, publish
from .release import Release, build_release, read_release

log = logging.getLogger(__name__)


def push(
    repo_id: str | None = None,
    project: StrPath | None = None,
    *,
    private: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    version: int | None = None,
    overwrite_readme: bool = False,
    allow_unportable: bool = False,
    timeout: float | None = None,
    model: str | None = None,
    use: Sequence[str] = (),
    trust_remote_code: bool = False,
) -> Push:
    """Check a project and publish it. Whatever fails, the version stays loadable.

    `repo_id` and `version` default to those in `build.toml`, and are saved there on success.
    `timeout` is the seconds that one case of the check may take. `model` is the model to check
    on, and `use` the mapping, for a kernel-builder project whose card shows none.
    """
    typed = None if repo_id is None else parse_repo_id(repo_id)
    found = find_project(project, prefer=typed and typed.partition("/")[2], any_author=True)
    if use and found.generated:
        raise UsageError(
            f"{found.name} is published with the mapping on its card.",
            "Leave out --use, and edit the snippet in CARD.md.",
        )
    uses = tuple(map(parse_use, use))
    if not (target := typed or found.repo_id):
        raise UsageError(
            f"{found.name} hasn't been pushed before, so its repo isn't known.",
            f"Name it: kernelgen push your-name/{found.name}",
        )
    target = parse_repo_id(target)
    version = found.version if version is None else version
    if version < 0:
        raise UsageError(f"There is no version {version}.", "Versions count up from 0.")
    candidate = replace(found, version=version)
    require_version_branch(candidate)
    warn_of_fixes(found)
    if not has_token():
        if not dry_run:
            raise UsageError("You aren't logged in to the Hugging Face Hub.", LOG_IN)
        log.warning("You aren't logged in, so a private repo will look like a new one.")
    remote = Remote(target)

    with tempfile.TemporaryDirectory(prefix="kernelgen-push-") as scratch:
        # The project stays as it is in a dry run, and until a new version is published.
        in_place = not dry_run and version == found.version
        folder = found.root if in_place else Path(scratch).resolve()
        release = built = build_release(candidate, folder)
        if not found.generated:
            snippet = _snippet(uses, target, version, model, trust_remote_code)
            release = with_rendered_card(built, candidate, target, snippet)
        if not allow_unportable:
            require_portable(folder, release.variants)
        cleared = preflight(
            remote, release, PushOptions(private, dry_run, create_pr, overwrite_readme)
        )
        package = Package(folder, read_uses(release.card), release.card, candidate)
        report = checks.check(
            package, model=model, use=use, timeout=timeout, trust_remote_code=trust_remote_code
        )
        if not _is_current(built, candidate, folder):
            raise KernelgenError(
                f"{found.name} changed while it was being checked, so nothing was uploaded.",
                "Push again.",
            )
        pushed = publish(cleared, report)
    if not dry_run:
        remember(found, pushed.repo_id, version)
    if pushed.status in ("published", "unchanged"):
        confirm_loads(pushed, release)
    return pushed


def _snippet(
    uses: tuple[Use, ...], repo_id: str, version: int, model: str | None, trust_remote_code: bool
) -> str | None:
    if not uses:
        return None
    from ..model import resolve_model
    from ..model.hub_defaults import default_repos
    from ..model.skeleton import true_size_model

    source = resolve_model(model, trust_remote_code=trust_remote_code)
    return write_snippet(
        uses,
        repo_id=repo_id,
        version=version,
        model=source.name,
        auto_class=source.auto_class,
        inherited=default_repos(true_size_model(source)),
        has_own_code=source.has_own_code,
    )


def _is_current(release: Release, project: Project, folder: Path) -> bool:
    """Whether the sources, the card and the build are still those that `release` was read from."""
    project = replace(open_project(project.root), version=release.version)
    same_sources = content_hash(project, read_sources(project)) == release.sources
    return same_sources and read_release(project, folder, release.variants) == release
