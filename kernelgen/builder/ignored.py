"""Keeping the files that git ignores out of what is built and published."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import pygit2

log = logging.getLogger(__name__)


def without_ignored(root: Path, paths: Sequence[Path]) -> list[Path]:
    """`paths`, less those that git ignores and the links to them. All are inside `root`."""
    with tempfile.TemporaryDirectory() as scratch:
        # With no repository, the project's own .gitignore files still say what is private.
        if (repository := _repository_of(root)) is None:
            repository = pygit2.init_repository(scratch, bare=True)
            repository.workdir = str(root)
        left_out = [p for p in paths if any(_ignores(repository, q) for q in (p, p.resolve()))]
    for path in left_out:
        _warn_once(path)
    return [path for path in paths if path not in left_out]


def _repository_of(root: Path) -> pygit2.Repository | None:
    """The repository that holds the project, unless it ignores all of the project."""
    with suppress(pygit2.GitError):  # there is none, or it belongs to another user
        repository = pygit2.Repository(root)
        if not repository.is_bare and not _ignores(repository, root / "build.toml"):
            return repository
    return None


def _ignores(repository: pygit2.Repository, path: Path) -> bool:
    name = path.relative_to(Path(repository.workdir).resolve()).as_posix()
    return repository.path_is_ignored(name) and name not in repository.index


@cache
def _warn_once(path: Path) -> None:
    log.warning("%s is ignored by git, so it is left out.", path)
