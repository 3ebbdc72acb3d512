"""`kernelgen push`: build, compare, check, publish, and load the result."""

import logging

from .. import checks
from ..builder.portability import require_portable
from ..errors import KernelgenError, UsageError
from ..project import StrPath, find_project
from .confirm import confirm_loads
from .failures import LOG_IN
from .manifest import remember, trying_version
from .names import parse_repo_id
from .publish import Push, publish
from .release import build_release, read_release
from .remote import Remote, has_token
from .survey import Options, survey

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
    trust_remote_code: bool = False,
) -> Push:
    """Check a project and publish it. Whatever fails, the version stays loadable.

    `repo_id` and `version` default to those in `build.toml`, and are saved there on success.
    `timeout` is the seconds that one case of the check may take.
    """
    typed = None if repo_id is None else parse_repo_id(repo_id)
    found = find_project(project, prefer=typed and typed.partition("/")[2])
    if not (target := typed or found.repo_id):
        raise UsageError(
            f"{found.name} hasn't been pushed before, so its repo isn't known.",
            f"Name it: kernelgen push your-name/{found.name}",
        )
    target = parse_repo_id(target)
    version = found.version if version is None else version
    if version < 0:
        raise UsageError(f"There is no version {version}.", "Versions count up from 0.")
    if not has_token():
        if not dry_run:
            raise UsageError("You aren't logged in to the Hugging Face Hub.", LOG_IN)
        log.warning("You aren't logged in, so a private repo will look like a new one.")
    remote = Remote(target)

    with trying_version(found, version) as candidate:
        release = build_release(candidate)
        if not allow_unportable:
            require_portable(candidate.root, release.variants)
        surveyed = survey(remote, release, Options(private, dry_run, create_pr, overwrite_readme))
        report = checks.check(candidate.root, timeout=timeout, trust_remote_code=trust_remote_code)
        if read_release(candidate) != release:
            raise KernelgenError(
                f"{found.name} changed while it was being checked, so nothing was uploaded.",
                "Push again.",
            )
        pushed = publish(surveyed, report)
    if not dry_run:
        remember(found, pushed.repo_id, version)
    if pushed.status in ("published", "unchanged"):
        confirm_loads(pushed, release)
    return pushed
