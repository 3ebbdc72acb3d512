"""Telling which of several generated texts a project's code came from."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from typing import TypeVar

T = TypeVar("T")


def likeness(one: str, other: str) -> float:
    """From 0 to 1, by the lines that they share."""
    lines = [[line for line in text.split("\n") if line.strip()] for text in (one, other)]
    return SequenceMatcher(None, lines[0], lines[1], autojunk=False).ratio()


def classes_of(layer: str, layers: str) -> str:
    """The source of a kernel's class and its Layout, from the text of a `layers.py`."""
    pattern = rf"^class {re.escape(layer)}(?:Layout)?\b.*\n(?:(?:[ \t].*)?\n)*"
    return "".join(re.findall(pattern, layers, re.M))


def best(scored: Iterable[tuple[float, T]]) -> T | None:
    """The first with the highest score. Planning is slow, so it stops at a score of 1."""
    highest, chosen = float("-inf"), None
    for score, candidate in scored:
        if score > highest:
            highest, chosen = score, candidate
        if score >= 1:
            break
    return chosen
