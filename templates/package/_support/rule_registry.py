"""Making sure that each of a Layout's conversion rules runs exactly once.

At every load, Transformers appends the rules to the list for the class's model type, so they pile
up. It may also read another list: the one for the class's name (ViT), or for the config's model
type (InternLM3).
"""

from collections.abc import Sequence
from typing import Any

from .imports import explained_imports


def register_once(
    ours: Sequence[Any], models: Sequence[Any], undo: Sequence[tuple[str, Any]], inside: bool
) -> list[tuple[str, Any]]:
    """`models` contain the Layout, innermost first. The outer model's rules run first.

    Returns the (key, rule) pairs that it added. If a further model turns out to contain these,
    pass them back as `undo`. With `inside`, they go on the innermost model's list and on no other,
    so that Transformers applies them to that model's weights alone.
    """
    with explained_imports():
        from transformers.conversion_mapping import (
            get_checkpoint_conversion_mapping,
            register_checkpoint_conversion_mapping,
        )

    def look_up(model: Any) -> tuple[str, list[Any]]:
        for key in (type(model).__name__, model.config.model_type):
            if (rules := get_checkpoint_conversion_mapping(key)) is not None:
                return key, rules
        return key, []

    def store(key: str, rules: list[Any]) -> None:
        lists[key] = rules
        register_checkpoint_conversion_mapping(key, rules, overwrite=True)

    lists = dict(map(look_up, models))
    for key, rule in undo:
        store(key, [old for old in lists[key] if not _places(rule, [old])])
    if inside:
        for key in list(lists)[1:]:
            store(key, [old for old in lists[key] if not _places(old, ours)])
            del lists[key]
    added = []
    for rule in ours:
        for key, rules in lists.items():
            if repeats := _places(rule, rules)[1:]:
                store(key, [old for place, old in enumerate(rules) if place not in repeats])
        homes = (key for key, rules in lists.items() if _places(rule, rules) or _feed(rules, rule))
        home = next(homes, list(lists)[-1])
        if not _places(rule, lists[home]):
            store(home, [*lists[home], rule])
            added.append((home, rule))
    return added


def _places(rule: Any, rules: Sequence[Any]) -> list[int]:
    ends = rule.source_patterns, rule.target_patterns
    return [i for i, old in enumerate(rules) if (old.source_patterns, old.target_patterns) == ends]


def _feed(rules: Sequence[Any], rule: Any) -> bool:
    """Whether `rules` produce the names that `rule` converts, so that it must run after them."""
    made = [target for other in rules for target in other.target_patterns if target]
    return any(target in source for target in made for source in rule.source_patterns)
