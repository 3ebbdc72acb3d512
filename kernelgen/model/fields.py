"""A config as plain values: a tree of parts, such as a text model and its towers."""

from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from transformers import PreTrainedConfig

Values = dict[str, Any]
Where = tuple[str, ...]


def parts(values: Values, where: Where = ()) -> Iterator[tuple[Where, Values]]:
    """`values` and each config nested in it, with the keys that lead there."""
    yield where, values
    for key, value in values.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from parts(value, (*where, key))


def main_part(config: PreTrainedConfig) -> Where:
    """Where the text model is, or else the whole."""
    text = config.get_text_config()
    return next(((key,) for key in config.sub_configs if getattr(config, key, None) is text), ())


def is_count(value: Any) -> TypeGuard[int]:
    return type(value) is int and value > 0


def each_count(value: Any, rule: Callable[[int], int]) -> Any:
    """`value` with `rule` applied to it, or to its items, where they are counts."""
    if isinstance(value, list):
        return [each_count(item, rule) for item in value]
    return rule(value) if is_count(value) else value
