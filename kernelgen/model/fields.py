"""A config as plain values: a tree of parts, such as a text model and its towers."""

from collections.abc import Iterator
from typing import Any

Values = dict[str, Any]
Where = tuple[str, ...]


def parts(values: Values, where: Where = ()) -> Iterator[tuple[Where, Values]]:
    """`values` and each config nested in it, with the keys that lead there."""
    yield where, values
    for key, value in values.items():
        if isinstance(value, dict) and "model_type" in value:
            yield from parts(value, (*where, key))


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0
