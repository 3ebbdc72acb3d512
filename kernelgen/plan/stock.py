"""The `Stock` that describes what a kernel takes for granted, as code for `layers.py`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ..templates.package._support.assumptions import settings_of


def stock_as_code(
    settings: Mapping[str, Any] | None = None, skips: str = "", copied: str = "", kind: str = ""
) -> str:
    """`skips` and `kind` are code."""
    given = {"settings": settings, "skips": skips, "copied": copied and repr(copied)}
    arguments = [kind, *(f"{name}={value}" for name, value in given.items() if value)]
    return f"Stock({', '.join(filter(None, arguments))})"


def skips_as_built(names: Iterable[str], owner: str = "self") -> str:
    """For a Layout, which looks at its children as it is built."""
    return f"as_built({owner}, {listed})" if (listed := list(names)) else ""


def skips_as_planned(module: nn.Module, names: Iterable[str]) -> str:
    """For a stateless kernel, which takes its children to be like those of `module`."""
    children = {name: module.get_submodule(name) for name in names}
    entries = [
        f"{name!r}: {stock_as_code(settings_of(child), kind=kind_of(type(child)))}"
        for name, child in children.items()
    ]
    return f"{{{', '.join(entries)}}}" if entries else ""


def kind_of(cls: type) -> str:
    """Torch has several classes of one name, such as `LayerNorm`, so its own aren't named."""
    is_in_nn = getattr(nn, cls.__name__, None) is cls
    return f"nn.{cls.__name__}" if is_in_nn else repr(cls.__name__)
