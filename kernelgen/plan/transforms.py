"""Parses `--rename old=new` and `--merge a,b=ab`."""

import keyword
from collections.abc import Sequence

from ..core.errors import UsageError


def parse_renames(typed: Sequence[str]) -> dict[str, str]:
    renames = {}
    for text in typed:
        old, new = _sides(text, "--rename weight=scale")
        if len(old) != 1 or old[0] in renames:
            raise UsageError(f"--rename {text} must name one thing, once.", "Use --merge to join.")
        renames[old[0]] = new
    return renames


def parse_merges(typed: Sequence[str]) -> dict[str, tuple[str, ...]]:
    merges = {}
    for text in typed:
        parts, name = _sides(text, "--merge q_proj,k_proj,v_proj=qkv_proj")
        if len(parts) < 2 or name in merges:
            raise UsageError(
                f"--merge {text} must join two or more layers under a new name.",
                "Use --rename for one.",
            )
        merges[name] = parts
    return merges


def _sides(text: str, example: str) -> tuple[tuple[str, ...], str]:
    left, _, right = text.partition("=")
    names = [name.strip() for name in (*left.split(","), right)]
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        raise UsageError(f"Can't read {text!r}.", f"For example: {example}")
    return tuple(names[:-1]), names[-1]
