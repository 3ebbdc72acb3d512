"""The two values that a push writes to `build.toml`: the version and the repo id."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import tomlkit

from ..project import Project, open_project, read_toml

log = logging.getLogger(__name__)


@contextmanager
def trying_version(project: Project, version: int) -> Iterator[Project]:
    """The project at `version`, which its metadata has to carry, until the block ends."""
    if version == project.version:
        yield project
        return
    path = project.root / "build.toml"
    before = path.read_bytes()
    _write(replace(project, version=version))
    ours = path.read_bytes()
    try:
        yield open_project(project.root)
    finally:
        if path.read_bytes() == ours:
            path.write_bytes(before)
        else:  # its owner has edited it since
            _write(replace(open_project(project.root), version=project.version))


def remember(project: Project, repo_id: str, version: int) -> None:
    if (project.repo_id, project.version) != (repo_id, version):
        _write(replace(project, repo_id=repo_id, version=version))
        log.info("build.toml now names %s and version %d", repo_id, version)


def _write(project: Project) -> None:
    path = project.root / "build.toml"
    document = read_toml(path)
    general = document.item("general").value
    general["version"] = project.version
    if project.repo_id and "hub" in general:
        general["hub"]["repo-id"] = project.repo_id
    elif project.repo_id:
        general["hub"] = tomlkit.table().add("repo-id", project.repo_id).add(tomlkit.nl())
    newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
    path.write_text(tomlkit.dumps(document), encoding="utf-8", newline=newline)
