"""Refusing a model whose settings select other code than the kernel was written for."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .holders import Holder, for_each_holder


def require_values(owner: Any, values: Mapping[str, Any], *, in_parent: bool = False) -> None:
    """Raise unless `owner`, a module or a dict, has these values at these dotted paths.

    A list stands for any of its items. A child module is compared by the name of its class, and a
    missing attribute counts as None. With `in_parent`, `owner` is a Layout, and the module that
    comes to hold it is checked.
    """
    if in_parent:

        def check_parent(_: nn.Module, holders: list[Holder]) -> None:
            if len(holders) == 1:
                require_values(holders[0].module, values)

        for_each_holder(owner, check_parent)
        return
    for path, expected in values.items():
        allowed = expected if isinstance(expected, list) else [expected]
        found = value_at(owner, path)
        if found not in allowed and not _is_replaced(owner, path):
            raise ValueError(
                f"This kernel was written for a model with {path}="
                f"{' or '.join(map(repr, allowed))}, and this one has {found!r}. "
                "Generate it again for this model."
            )


def _is_replaced(owner: Any, path: str) -> bool:
    """Whether another kernel's Layout stands there. That one has checked its own settings."""
    child = path.partition(".")[0]
    return type(getattr(owner, child, owner)).__name__.endswith("Layout")


def value_at(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    return type(owner).__name__ if isinstance(owner, nn.Module) else owner
