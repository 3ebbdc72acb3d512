"""A class from a model's own code. A package can't import it, so `layers.py` holds a copy."""

import ast
import builtins
import inspect
import textwrap
from dataclasses import dataclass
from typing import Any

import torch
import transformers.activations

from ...deriving.trace.values import code_of
from ...plan import stock_code as code
from ...plan.probing import NoMatch

_LIBRARIES = (torch, torch.nn, torch.nn.functional, transformers.activations)


@dataclass(frozen=True)
class Copy:
    source: str  # the class, after whatever it uses from its own file
    imports: tuple[str, ...]
    from_transformers: tuple[str, ...]

    @property
    def guarded_names(self) -> list[str]:
        return [line.rpartition(" ")[2] for line in self.from_transformers]


def copy_of(cls: type) -> Copy:
    namespace = vars(inspect.getmodule(cls))
    definitions: list[str] = []
    imports: list[str] = []
    seen = set(vars(builtins)) - namespace.keys()

    def need(name: str) -> None:
        if name in seen or name not in namespace:  # or else it is a local variable
            return
        seen.add(name)
        value = namespace[name]
        if inspect.ismodule(value):
            if value.__name__.partition(".")[0] not in ("torch", "math"):
                raise _not_carried(name)
            imports.append(code.import_of(value, name))
        elif type(value) in (bool, int, float, str):
            definitions.append(f"{name} = {code_of(value).template}")
        elif home := _library_of(name, value):
            imports.append(f"from {home} import {name}")
        elif getattr(value, "__module__", None) == cls.__module__:
            tree = _definition(name, value)
            for other in sorted(code.names_read([tree])):
                need(other)
            definitions.append(ast.unparse(tree))
        else:
            raise _not_carried(name)

    need(cls.__name__)
    guarded = tuple(line for line in imports if line.startswith("from transformers"))
    return Copy("\n\n\n".join(definitions), tuple(sorted({*imports} - {*guarded})), guarded)


def _library_of(name: str, value: Any) -> str | None:
    own = inspect.getmodule(value)
    homes = [*_LIBRARIES, *([own] if own and own.__name__.startswith("transformers.") else [])]
    return next((home.__name__ for home in homes if vars(home).get(name, home) is value), None)


def _not_carried(name: str) -> NoMatch:
    return NoMatch(f"it is the model's own code, and a package can't carry its `{name}`")


def _definition(name: str, value: Any) -> ast.stmt:
    """Without annotations that would need more imports."""
    if not (inspect.isclass(value) or inspect.isfunction(value)) or value.__name__ != name:
        raise _not_carried(name)
    tree = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    return code.portable(tree)
