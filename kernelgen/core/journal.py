"""Changing several files so that a failure, or a kill, at any point can be undone.

Each file's old and new content is first staged in a folder of the root, and then a journal lists
them. Removing the journal commits the change. A folder that is found later is that of a killed run.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

FOLDER = ".kernelgen-writing"
_JOURNAL = "journal.json"  # each file's path, with the digest of its new content


def stage(root: Path, changes: Mapping[str, bytes | None], read: Mapping[str, bytes]) -> None:
    """All that needs space is written here, so a full disk stops us before the first change."""
    (folder := root / FOLDER).mkdir(parents=True)
    for number, (name, content) in enumerate(changes.items()):
        _write(folder / f"{number}.old", read.get(name), like=root / name)
        _write(folder / f"{number}.new", content, like=root / name)
    digests = {name: _digest(content) for name, content in changes.items()}
    _write(folder / "journal.new", json.dumps(digests).encode(), like=folder)
    (folder / "journal.new").rename(folder / _JOURNAL)


def commit(root: Path) -> None:
    folder, entries = root / FOLDER, _entries(root)
    for number, (name, digest) in enumerate(entries.items()):
        if digest is None:
            (root / name).unlink()
        else:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.new").replace((root / name).resolve())  # a link stays a link
    for name in (name for name, digest in entries.items() if digest is None):
        _remove_empty_folders(root, name)
    (folder / _JOURNAL).unlink()


def undo(root: Path) -> None:
    """Put back each file of a change that wasn't committed, unless it has been edited since."""
    folder = root / FOLDER
    for number, (name, digest) in enumerate(_entries(root).items()):
        target, old = (root / name).resolve(), folder / f"{number}.old"
        found = target.read_bytes() if target.is_file() else None
        if not target.is_relative_to(root) or old.is_symlink():
            continue  # a journal that came with the folder is anybody's
        if _digest(found) == digest and old.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            old.replace(target)
        elif _digest(found) == digest:
            target.unlink(missing_ok=True)
        _remove_empty_folders(root, name)
    (folder / _JOURNAL).unlink(missing_ok=True)
    if folder.exists():
        shutil.rmtree(folder)


def _entries(root: Path) -> dict[str, str | None]:
    journal = root / FOLDER / _JOURNAL
    return json.loads(journal.read_bytes()) if journal.is_file() else {}


def _digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def _write(path: Path, content: bytes | None, like: Path) -> None:
    if content is None:
        return
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if like.is_file():
        shutil.copymode(like, path)


def _remove_empty_folders(root: Path, name: str) -> None:
    for folder in Path(name).parents[:-1]:
        with suppress(OSError):  # it still holds other files
            (root / folder).rmdir()
