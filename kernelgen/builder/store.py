"""Putting variants on disk, so that `build/` is always a whole build: the old one or the new."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from .variant import Files, Variant


def read_tree(folder: Path) -> dict[str, bytes]:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(folder).parts
    }


def write_tree(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_build(root: Path, variants: Sequence[Variant]) -> bool:
    """Make `root/build` hold exactly these variants. False if it did already."""
    files = {f"{v.name}/{name}": content for v in variants for name, content in v.files.items()}
    target = root / "build"
    if read_tree(target) == files:
        return False
    with tempfile.TemporaryDirectory(dir=root, prefix=".build-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        write_tree(new, files)
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise
    return True
