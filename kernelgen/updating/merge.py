"""The three-way merge of a project: what kernelgen wrote, what is there, and what it writes now."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from ..core.errors import UsageError
from ..core.files import Files, decoded, encoded
from ..render.bodies import imported_files
from .imports import Relocation
from .likeness import likeness
from .text import merge_text


@dataclass(frozen=True)
class Merged:
    files: Files  # the whole result
    moved: Mapping[str, str]  # from the old path to the new
    conflicts: tuple[str, ...]
    kept: tuple[str, ...]  # the owner's version, of a file that has changed or is gone


def merge_trees(base: Files, yours: Files, new: Files, starters: Collection[str] = ()) -> Merged:
    """Where one of `starters` conflicts, the owner's version stays whole: it is their kernel."""
    moves = find_moves(base, new)
    relocation = Relocation.of(moves, {*base, *yours} - {*moves.values()})
    origins = {target: source for source, target in moves.items()}

    def text(files: Files, name: str) -> str:
        return relocation.applied(name, decoded(files.get(name, b""), name))

    def relocated(name: str) -> bytes:
        with suppress(UsageError):  # a file that isn't text has no imports
            return encoded(text(yours, name), like=yours[name])
        return yours[name]

    files: dict[str, bytes] = {}
    dropped: dict[str, bytes] = {}
    conflicts: list[str] = []
    whole: set[str] = set()
    for name, content in new.items():
        origin = origins.get(name, name)
        source = origin if origin in yours else name
        if source not in yours:
            # A file that the owner deleted stays deleted.
            (dropped if origin in base else files)[name] = content
        elif source == name and base.get(name) == content:
            files[name] = relocated(name)
        elif b"\0" in yours[source]:  # git takes such a file for binary
            raise UsageError(f"{source} isn't UTF-8 text: it holds a NUL.", "Save it as UTF-8.")
        else:
            merged, clean = merge_text(text(base, origin), text(yours, source), decoded(content))
            if not clean and name in starters:
                merged, clean = text(yours, source), True
                whole.add(name)
            files[name] = encoded(merged, like=yours[source])
            conflicts += [] if clean else [name]
            if source != name and yours.get(name, files[name]) != files[name]:
                raise UsageError(f"{source} has to move to {name}, which exists.", "Rename that.")
    for name in yours.keys() - new.keys() - moves.keys():
        untouched = name in base and text(yours, name) == text(base, name)
        (dropped if untouched else files)[name] = relocated(name)

    # A file with conflict marks can't be parsed, so both of its sides count.
    sides = [(name, new[name]) for name in conflicts]
    sides += [(n, relocated(origins[n] if origins.get(n) in yours else n)) for n in conflicts]
    files |= _still_imported([*files.items(), *sides], dropped)
    return Merged(
        dict(sorted(files.items())),
        moved={source: target for source, target in sorted(moves.items()) if source in yours},
        conflicts=tuple(sorted(conflicts)),
        kept=tuple(sorted(whole | (files.keys() & base.keys() - new.keys()))),
    )


def find_moves(base: Files, new: Files) -> dict[str, str]:
    """Pair the files that are gone with those that are new, by content and name, as git does."""
    scored = [
        (likeness(decoded(base[old]), decoded(new[name])) + _name_bonus(old, name), old, name)
        for old in base.keys() - new.keys()
        for name in new.keys() - base.keys()
        if PurePosixPath(old).suffix == PurePosixPath(name).suffix
    ]
    moves: dict[str, str] = {}
    for score, old, name in sorted(scored, reverse=True):
        if score >= 0.5 and old not in moves and name not in moves.values():
            moves[old] = name
    return moves


def _name_bonus(old: str, new: str) -> float:
    """A path that has only gained a prefix is a move, however much of the file has changed."""
    if new.endswith(re.sub(r"^(torch-ext/)?[^/]+/", "", old)):
        return 0.5
    return 0.15 if PurePosixPath(old).name == PurePosixPath(new).name else 0


def _still_imported(importers: Iterable[tuple[str, bytes]], dropped: Files) -> dict[str, bytes]:
    needed: dict[str, bytes] = {}
    waiting = [(name, content) for name, content in importers if name.endswith(".py")]
    while waiting and dropped:
        name, content = waiting.pop()
        with suppress(SyntaxError, ValueError, UsageError):
            for path in set(imported_files(name, decoded(content))) & dropped.keys() - {*needed}:
                needed[path] = dropped[path]
                waiting.append((path, dropped[path]))
    return needed
