"""Making each of a Layout's conversion rules run once, in a list that its model reads.

Transformers appends the rules again at every load, under the class's model type. But it looks first
under the class's name, as for ViT, and then under the config's type, as for InternLM3.
"""

from collections.abc import Sequence
from typing import Any


def register_once(ours: Sequence[Any], models: Sequence[Any]) -> None:
    """`models` hold the Layout, innermost first. An outer model's rules run before an inner's."""
    from transformers import conversion_mapping as registry

    def look_up(model: Any) -> tuple[str, list[Any]]:
        for key in (type(model).__name__, model.config.model_type):
            if (rules := registry.get_checkpoint_conversion_mapping(key)) is not None:
                return key, rules
        return key, []

    def store(key: str, rules: list[Any]) -> None:
        lists[key] = rules
        registry.register_checkpoint_conversion_mapping(key, rules, overwrite=True)

    lists = dict(map(look_up, models))
    for rule in ours:
        for key, rules in lists.items():
            if repeats := _places(rule, rules)[1:]:
                store(key, [old for place, old in enumerate(rules) if place not in repeats])
        homes = (key for key, rules in lists.items() if _places(rule, rules) or _feed(rules, rule))
        home = next(homes, list(lists)[-1])
        if not _places(rule, lists[home]):
            store(home, [*lists[home], rule])


def _places(rule: Any, rules: Sequence[Any]) -> list[int]:
    ends = rule.source_patterns, rule.target_patterns
    return [i for i, old in enumerate(rules) if (old.source_patterns, old.target_patterns) == ends]


def _feed(rules: Sequence[Any], rule: Any) -> bool:
    """Whether `rules` make the names that `rule` takes, so that it has to run after them."""
    made = [target for other in rules for target in other.target_patterns if target]
    return any(target in source for target in made for source in rule.source_patterns)
