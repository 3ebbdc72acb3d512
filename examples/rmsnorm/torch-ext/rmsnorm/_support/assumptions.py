"""The settings that a kernel was written for. Other values select other stock code."""

from collections.abc import Mapping
from typing import Any, Optional

from torch import Tensor, nn

from .stock_code import function_name

_SCALARS = (bool, int, float, str, type(None))
_REPLACED = "a function that isn't the library's"


def require_values(owner: Any, values: Mapping[str, Any]) -> None:
    """Refuse a model unless `owner`, a module or a dict, has these values at these dotted paths.

    A list stands for any of its items. A child module is compared by the name of its class, a
    function by its name, and a missing attribute counts as None.
    """
    if difference := other_setting(owner, values):
        raise ValueError(
            f"This kernel was written for {difference}. Generate it again for this model."
        )


def other_setting(owner: Any, values: Mapping[str, Any]) -> Optional[str]:
    """The first of `values` that `owner` doesn't have, as words for a message."""
    for path, expected in values.items():
        allowed = expected if isinstance(expected, list) else [expected]
        found = value_at(owner, path)
        if (found not in allowed and not _has_own_kernel(owner, path)) or found is _REPLACED:
            wanted = " or ".join(map(repr, allowed))
            return f"a model with {path}={wanted}, and this one has {found!r}"
    return None


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its public numbers, flags and functions. Not its counts, which sharding changes."""
    return {
        name: value_at(module, name)
        for name, value in vars(module).items()
        if not name.startswith(("_", "num_", "training", "forward", "stock"))
        and (isinstance(value, _SCALARS) or callable(value))
    }


def value_at(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    if isinstance(owner, (nn.Module, Tensor)):
        return type(owner).__name__
    return (function_name(owner) or _REPLACED) if callable(owner) else owner


def _has_own_kernel(owner: Any, path: str) -> bool:
    """Whether a Layout that has moved its weights stands there. It checks its own settings."""
    child = path.partition(".")[0]
    return type(getattr(owner, child, owner)).__name__.endswith("Layout")
