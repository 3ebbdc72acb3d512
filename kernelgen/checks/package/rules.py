"""Each layer and its Layout follow the loader's rules, which it checks late or not at all."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...compare.sites import layout_of
from ...compat.kernels import is_placeholder
from ...core.card import Use
from ..harness.subject import Subject
from ..harness.verdict import fail_on

_FLAGS = ("has_backward", "can_torch_compile")
_TOLERATED = {*_FLAGS, "__copy__", "__deepcopy__"}


def run(subject: Subject) -> str:
    fail_on([problem for use, cls in subject.layers.items() for problem in _problems(use, cls)])
    return f"Obeyed by {', '.join(use.layer for use in subject.layers)}."


def _problems(use: Use, layer: Any) -> Iterator[str]:
    name = use.layer
    if inspect.isfunction(layer) and use.key == name:  # the package's own, which no loader binds
        return
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        yield f"{name} isn't a subclass of nn.Module."
        return
    if inspect.getattr_static(layer, "__init__") is not nn.Module.__init__:
        yield f"{name} has an __init__. Only its Layout may."
    for member in sorted(set(dir(layer)) - set(dir(nn.Module)) - _TOLERATED):
        yield f"{name} has the member {member}. Only `forward` is carried over: move it out."
    for flag in _FLAGS:
        if not isinstance(getattr(layer, flag, True), bool):
            yield f"{name}.{flag} must be True or False."

    layout = layout_of(layer)
    if layout is None:
        if not isinstance(use.key, str):
            yield f"A fusion needs a class named exactly {name}Layout, in the same file as {name}."
    elif "forward" not in vars(layout) or is_placeholder(layout.forward):
        yield (
            f"{name}Layout has no `forward` of its own. train() runs that one, and the one that "
            "Transformers puts in its place returns None."
        )
    elif _parameters(layout) != _parameters(layer):
        yield (
            f"{name}.forward takes ({_parameters(layer)}), and {name}Layout.forward takes "
            f"({_parameters(layout)}). They must be the same."
        )


def _parameters(cls: Any) -> str:
    bare = {"annotation": inspect.Parameter.empty, "default": inspect.Parameter.empty}
    return ", ".join(
        str(p.replace(**bare))  # type: ignore[arg-type]
        for p in inspect.signature(cls.forward).parameters.values()
    )
