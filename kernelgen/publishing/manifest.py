"""What a push reads from `build.toml`, and the two values that it saves there."""

import logging

import tomlkit
from tomlkit.exceptions import TOMLKitError

from ..builder.settings import read_settings
from ..core.errors import KernelgenError, UsageError, one_line
from ..core.files import edit_file
from ..core.project import Project
from ..hub.names import branch_of

log = logging.getLogger(__name__)


def require_version_branch(project: Project) -> None:
    """Refuse another `branch` in build.toml: its owner doesn't expect the live version to move."""
    branch, ours = read_settings(project).branch, branch_of(project.version)
    if branch not in (None, ours):
        raise UsageError(
            f"build.toml sets `branch` under [general.hub] to {branch!r}, and kernelgen pushes "
            f"only to a version's branch, here {ours}.",
            f"Remove that line to publish as {ours}. For a review first, add --create-pr.",
        )


def remember(project: Project, repo_id: str, version: int) -> None:
    """Save the repo and the version. The push has succeeded, so a failure is only a warning."""

    def updated(text: str) -> str:
        document = tomlkit.parse(text)
        general = document["general"]
        assert isinstance(general, dict)
        if version != project.version:
            general["version"] = version
        if "hub" not in general:
            general["hub"] = tomlkit.table().add("repo-id", repo_id).add(tomlkit.nl())
        elif repo_id != project.repo_id:
            general["hub"]["repo-id"] = repo_id
        return tomlkit.dumps(document)

    if (project.repo_id, project.version) == (repo_id, version):
        return
    try:
        edit_file(project.root / "build.toml", updated)
    except (OSError, KernelgenError, TOMLKitError) as error:
        log.warning(
            'build.toml couldn\'t be updated (%s). Set version = %d there, and repo-id = "%s" '
            "under [general.hub].",
            *(one_line(error), version, repo_id),
        )
    else:
        log.info("build.toml now names %s and version %d", repo_id, version)
