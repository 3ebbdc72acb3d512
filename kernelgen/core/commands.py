"""The commands that we suggest, written so that they work as they are pasted."""

import shlex
from pathlib import Path


def command(*words: str | Path) -> str:
    return shlex.join(["kernelgen", *(short_path(w) if isinstance(w, Path) else w for w in words)])


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
