"""Naming a line of a build by the file that its author edits."""

from collections.abc import Iterable
from pathlib import Path

from ..loading.package import Package


def source_name(package: Package, file: Path) -> str:
    inside = file.relative_to(package.root)
    if package.project is None:
        return inside.as_posix()
    source = package.project.sources.joinpath(*inside.parts[2:])
    return source.relative_to(package.project.root).as_posix()


def in_package(package: Package, frames: Iterable[tuple[str, int]]) -> str:
    """The first of these stack frames that is in the package, or "" if none is."""
    for file, line in frames:
        if Path(file).is_relative_to(package.root / "build"):
            return f"{source_name(package, Path(file))}:{line}"
    return ""
