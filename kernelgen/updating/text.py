"""The three-way merge of one file."""

import re
import tempfile
from collections.abc import Sequence
from difflib import SequenceMatcher

from ..core.generator import VERSION


def merge_text(base: str, yours: str, new: str) -> tuple[str, bool]:
    """The merged text, and whether it is free of conflicts."""
    if yours in (base, new):
        return new, True
    if new == base:
        return yours, True
    # Some editors drop the last newline, which git would take for an edit of the last line.
    yours = yours.removesuffix("\n") + "\n"
    merged, clean = _git_merge(base, yours, new)
    if clean or not base:
        return merged, clean
    yours = _without_stray_spaces(base, yours)
    base, new = _with_free_edits(base, yours, new)
    return _git_merge(base, yours, new)


def _without_stray_spaces(base: str, yours: str) -> str:
    """Spaces at the end of one of our lines are no edit that is worth a conflict."""
    ours = set(base.split("\n"))
    lines = ((line, line.rstrip(" \t")) for line in yours.split("\n"))
    return "\n".join(bare if bare in ours and line not in ours else line for line, bare in lines)


def _git_merge(base: str, yours: str, new: str) -> tuple[str, bool]:
    import pygit2  # only an edited file needs it

    sides = {"base": base, "yours": yours, f"kernelgen {VERSION}": new}
    with tempfile.TemporaryDirectory() as scratch:
        store = pygit2.init_repository(scratch, bare=True)
        ancestor, ours, theirs = [
            pygit2.IndexEntry(label, store.create_blob(text.encode()), pygit2.enums.FileMode.BLOB)
            for label, text in sides.items()
        ]
        result = store.merge_file_from_index(ancestor, ours, theirs, use_deprecated=False)
    return result.contents, result.automergeable


def _with_free_edits(base: str, yours: str, new: str) -> tuple[str, str]:
    """`base` and `new`, with those of the owner's edits that touch none of our changes.

    Git reports a conflict when two changes are only neighbours. So both sides get the comments and
    top-level blocks that the owner added, and the owner's version of lines that we left alone.
    """
    old, theirs, ours = (re.findall(r".*\n|.+", text) for text in (base, yours, new))
    # Where each gap between two old lines is now. One inside a changed run has no place.
    places: dict[int, int] = {}
    unchanged: set[int] = set()
    for tag, start, end, new_start, new_end in _edits(old, ours):
        if tag == "equal":
            places |= {start + step: new_start + step for step in range(end - start)}
            # A line that repeats may have been paired with another copy of itself.
            unchanged |= {i for i in range(start, end) if (old + ours).count(old[i]) == 2}
        places |= {start: new_start, end: new_end}
    places[0] = 0
    for tag, start, end, their_start, their_end in reversed(_edits(old, theirs)):
        if tag == "equal" or start not in places:
            continue
        lines, here = (
            theirs[their_start:their_end],
            slice(places[start], places[start] + end - start),
        )
        if tag == "insert":
            is_free = _stands_alone(lines, ours[here.start :])
        else:
            is_free = unchanged.issuperset(range(start, end)) and ours[here] == old[start:end]
        if is_free:
            old[start:end] = ours[here] = lines
    return "".join(old), "".join(ours)


def _edits(before: list[str], after: list[str]) -> Sequence[tuple[str, int, int, int, int]]:
    return SequenceMatcher(None, before, after, autojunk=False).get_opcodes()


def _stands_alone(added: list[str], following: list[str]) -> bool:
    def first_code(lines: list[str]) -> str:
        return next((x for x in lines if x.strip() and not x.lstrip().startswith(("# ", "//"))), "")

    first = first_code(added)
    at_top_level = not (first[:1].isspace() or first_code(following)[:1].isspace())
    # A decorator belongs to the definition below it, which may be what changed.
    return not first or (at_top_level and not added[-1].startswith("@"))
