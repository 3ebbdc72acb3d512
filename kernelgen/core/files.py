"""Reading folders, and the one way to write a user's files."""

import codecs
import difflib
import hashlib
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from . import journal
from .errors import UsageError

Files = Mapping[str, bytes]  # by their POSIX path from some root
Changes = Mapping[str, bytes | None]  # None removes a file

_STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def read_tree(folder: Path, suffixes: str | tuple[str, ...] = "") -> dict[str, bytes]:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.name.endswith(suffixes)
        and path.is_file()
        and "__pycache__" not in path.relative_to(folder).parts
    }


def write_tree(folder: Path, files: Files) -> None:
    """Fill a folder of our own. A user's files go through `write_files`."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def changes_between(before: Files, after: Files) -> Changes:
    """In the order of `after`, with the removals last."""
    written = {name: content for name, content in after.items() if content != before.get(name)}
    return {**written, **dict.fromkeys(sorted(before.keys() - after.keys()))}


def decoded(content: bytes, name: object = "A file") -> str:
    """The text of a file that people edit, with no BOM and with LF line endings."""
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise UsageError(f"{name} isn't UTF-8 text.", "Save it as UTF-8.") from None


def encoded(text: str, like: bytes) -> bytes:
    """The inverse of `decoded`. It keeps the BOM of `like`, and each unchanged line's ending."""
    bom = codecs.BOM_UTF8 if like.startswith(codecs.BOM_UTF8) else b""
    if b"\r" not in like:
        return bom + text.encode()
    ending = b"\r\n" if 2 * like.count(b"\r\n") >= like.count(b"\n") else b"\n"
    old, new = (data.splitlines(keepends=True) for data in (like[len(bom) :], text.encode()))
    lines = [line.replace(b"\n", ending) for line in new]
    plain = decoded(like).encode().splitlines(keepends=True)
    for i, j, size in difflib.SequenceMatcher(None, plain, new, False).get_matching_blocks():
        lines[j : j + size] = old[i : i + size]
    return bom + b"".join(lines)


def edit_file(path: Path, change: Callable[[str], str]) -> None:
    """Replace the text of a user's file with `change(text)`."""
    before = path.read_bytes()
    after = encoded(change(decoded(before, path)), like=before)
    write_files(path.parent, {path.name: after}, {path.name: before})


def write_files(root: Path, changes: Changes, read: Files) -> None:
    """Make all of `changes` under `root`, or none of them.

    `read` holds the files as the caller read them. A file that has changed since, or that exists
    and isn't in `read`, is refused. Ctrl-C and SIGTERM take effect once the write is over.
    """
    root = root.resolve()
    changes = {name: content for name, content in changes.items() if content != read.get(name)}
    if not changes:
        return
    made = [folder for folder in (root, *root.parents) if not folder.exists()]
    with one_writer(root), _signals_deferred():
        journal.undo(root)
        try:
            refuse_unsafe_changes(root, changes, read)
            journal.stage(root, changes, read)
            journal.commit(root)
        finally:
            journal.undo(root)
            for folder in made:
                with suppress(OSError):  # it holds the new files
                    folder.rmdir()


def undo_killed_write(root: Path) -> None:
    """Call this before reading a folder that `write_files` may have been killed in."""
    if (root / journal.FOLDER).is_dir():
        with one_writer(root), _signals_deferred():  # which waits for a writer that is alive
            journal.undo(root)


def refuse_unsafe_changes(root: Path, changes: Changes, read: Files) -> None:
    """The checks of `write_files`, which a dry run makes too."""
    created = [root / name for name in changes if name not in read]
    blocking = {path for path in created if os.path.lexists(path)}
    refuse_collisions(blocking | {p for path in created for p in path.parents if p.is_file()})
    for name in changes:
        path = root / name
        if not path.resolve().is_relative_to(root.resolve()):
            raise UsageError(f"{path} leads out of {root}.", "Replace the link with a copy.")
        if name in read and (not path.is_file() or path.read_bytes() != read[name]):
            raise UsageError(
                f"{path} changed while kernelgen was working, so nothing was written.",
                "Run the command again.",
            )
        if name in read and not os.access(path, os.W_OK):
            raise UsageError(f"{path} is read-only.", "Make it writable.")


def refuse_collisions(paths: set[Path]) -> None:
    if paths:
        raise UsageError(
            f"These are in the way: {', '.join(map(str, sorted(paths)))}.",
            "Move them, or choose another folder with --out.",
        )


def one_writer(root: Path) -> FileLock:
    """Stops two commands from both passing the checks before either has written."""
    key = hashlib.sha256(os.fsencode(Path.home()) + os.fsencode(root)).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"kernelgen-{key}.lock"))


@contextmanager
def _signals_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield
        return
    received: list[int] = []
    handlers = {
        s: signal.signal(s, lambda number, _: received.append(number)) for s in _STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in received:
            signal.raise_signal(pending)
