"""Parses `CLASS:PATH` selectors, and finds the sibling modules that they name."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import UsageError, suggest
from .names import folded

if TYPE_CHECKING:
    from .facts import Facts

log = logging.getLogger(__name__)

EXAMPLE = "kernelgen fuse 'RMSNorm:*.post_attention_layernorm' 'MLP:*.mlp'"


@dataclass(frozen=True)
class Selector:
    class_name: str  # may be empty
    segments: tuple[str, ...]
    names_one_layer: bool = False

    def __str__(self) -> str:
        return ".".join(self.segments)

    def matches(self, pattern: str) -> bool:
        """A selector may leave out any number of a path's leading segments."""
        found = pattern.casefold().split(".")[-len(self.segments) :]
        return len(found) == len(self.segments) and all(
            typed in ("*", part) for typed, part in zip(self.segments, found, strict=True)
        )


def parse_selectors(typed: Sequence[str]) -> list[Selector]:
    if len(typed) < 2:
        raise UsageError("A fusion takes two or more modules.", f"For example: {EXAMPLE}")
    return [parse_selector(text) for text in typed]


def parse_selector(text: str) -> Selector:
    # cmd.exe passes single quotes on, and Python spells an index with brackets.
    cleaned = re.sub(r"\[(\d+|\*)\]", r".\1", re.sub(r"\s+", "", text).strip("'\","))
    class_name, _, path = cleaned.rpartition(":")
    parts = path.casefold().split(".")
    well_formed = all(re.fullmatch(r"\w+|\*", part) for part in parts)
    if not well_formed or ":" in class_name or not parts[-1].isidentifier():
        raise UsageError(f"Can't read {text!r} as CLASS:PATH.", f"For example: {EXAMPLE}")
    segments = tuple("*" if part.isdigit() else part for part in parts)
    return Selector(class_name, segments, any(part.isdigit() for part in parts))


def resolve_siblings(facts: "Facts", selectors: Sequence[Selector]) -> tuple[str, list[str]]:
    """The full pattern of the selectors' parent, and the name of each child."""
    from .facts import pattern_of

    classes: dict[str, set[str]] = {}
    for path, module in facts.modules.items():
        classes.setdefault(pattern_of(path), set()).add(type(module).__name__)
    found = [_children_by_parent(selector, classes, facts.model_type) for selector in selectors]

    parents = [parent for parent in found[0] if all(parent in others for others in found)]
    if not parents:
        homes = (
            f"{s.segments[-1]} is in {next(iter(f)) or 'the model itself'}"
            for s, f in zip(selectors, found, strict=True)
        )
        raise UsageError(
            f"Only children of one parent can be fused: {', '.join(homes)}.",
            f"See what can be: {facts.scan_command}",
        )
    for calls in (facts.calls, facts.main_calls):
        running = {pattern_of(call.path) for call in calls}
        parents = [parent for parent in parents if parent in running] or parents
    if len(parents) > 1:
        raise UsageError(
            f"Those modules are in several places: {', '.join(parents)}.",
            f"Give a full path, such as '{parents[0]}.{selectors[0].segments[-1]}'.",
        )
    names = [children[parents[0]] for children in found]
    if len(set(names)) < len(names):
        raise UsageError("A module is named twice.", "Name each once.")
    if any(selector.names_one_layer for selector in selectors):
        log.info("Every layer is fused, not one alone: Transformers patches the layer's class.")
    return parents[0], names


def _children_by_parent(
    selector: Selector, classes: dict[str, set[str]], model: str
) -> dict[str, str]:
    patterns = [pattern for pattern in classes if selector.matches(pattern)]
    if not patterns:
        leaf = selector.segments[-1]
        same_leaf = [p for p in classes if p.casefold().rpartition(".")[2] == leaf]
        leaves = {pattern.rpartition(".")[2] for pattern in classes} - {"*"}
        fix = suggest(str(selector), same_leaf) if same_leaf else suggest(leaf, leaves)
        raise UsageError(f"{model} has no module at {selector}.", fix)
    wanted = folded(selector.class_name)
    of_class = [p for p in patterns if any(wanted in folded(name) for name in classes[p])]
    if not of_class:
        actual = min(classes[patterns[0]])
        raise UsageError(
            f"{patterns[0]} is a {actual} in {model}, not a {selector.class_name}.",
            f"Write '{actual}:{selector}', or leave the class out.",
        )
    return dict(pattern.rpartition(".")[::2] for pattern in of_class)
