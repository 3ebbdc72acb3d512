"""Kernels for a model that brings its own code, which Transformers runs with `trust_remote_code`.

A package can't import that code, so it meets the classes in the built model. It can't know them by
name either, since their authors can change them. So it holds each file's fingerprint, and a model
whose files differ gets none of its kernels.
"""

import ast
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from . import written_for
from .holders import announce, nearest_model
from .layout_base import LayoutBase
from .runtime import fall_back
from .stock import stock_class
from .stock_code import _outline

_HOME = "transformers_modules."


class OwnCodeLayout(LayoutBase):
    """The base of a Layout for a class of that code.

    The model is built from its own classes. Then each such module gets a class that extends both
    its own and the Layout, and `prepare` is called.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self.stock_class is nn.Module:
            raise TypeError(f"Load the model without {type(self).__name__}, then call `kernelize`.")
        super().__init__(*args, **kwargs)
        self.prepare()

    def __reduce_ex__(self, protocol: Any) -> tuple:
        """Pickle finds a class by its name, which `extended` doesn't give it."""
        return _blank, (type(self).__bases__[0], self.stock_class), self.__getstate__()


def _blank(layout: type, stock: type) -> Any:
    return object.__new__(extended(layout, stock))


@functools.cache
def extended(layout: Any, stock: type) -> type:
    # Transformers wraps a layer's `forward` for gradient checkpointing as its class is made.
    members = {"stock_class": stock, "forward": layout.forward, "__module__": layout.__module__}
    return type(stock.__name__, (layout, stock), members)


def is_for_own_code(layout: Any) -> bool:
    return isinstance(layout, type) and issubclass(layout, OwnCodeLayout)


def takes(key: str, kind: type) -> bool:
    """Whether an `OwnCodeLayout` under this key of a mapping is for the class `kind`."""
    return is_own(kind.__module__) and bool(re.search(key, kind.__name__))


def take_over(model: Any, layouts: Mapping[str, Any]) -> None:
    """Give a model that has just been built these `OwnCodeLayout`s, each under its key."""
    modules, changed = [*model.modules()], set()
    for module in reversed(modules[1:]):  # children first, as in building
        layout = next((cls for key, cls in layouts.items() if takes(key, type(module))), None)
        if getattr(layout, "adds_loss", False):
            layout.prepare(nearest_model(model, module))  # type: ignore[union-attr]
        elif layout is not None:
            module.__class__ = extended(layout, module.__class__)
            module.prepare()
            changed.add(module)
    announce(model, changed)


def file_of(module: nn.Module, method: str = "forward") -> ModuleType:
    """Where a copy of the module's stock `method` finds the globals of the original."""
    return sys.modules[getattr(stock_class(module), method).__module__]


def is_own(home: str) -> bool:
    """`home` is the name of a Python module."""
    return home.startswith(_HOME)


def lasting_name(home: str) -> str:
    """Without the folder of a model's own file, which is named after its revision."""
    return home.rpartition(".")[2] if is_own(home) else home


def is_written_for(model_class: type) -> bool:
    """Whether the package may give this model its kernels. If not, it warns."""
    if not written_for.FINGERPRINTS:
        return True
    found = fingerprints(model_class)
    changed = [name for name in found if found[name] != written_for.FINGERPRINTS.get(name)]
    if found and not changed:
        return True
    differs = f"{changed[0]} differs from" if changed else f"{model_class.__name__} doesn't run"
    return fall_back(f"{differs} the model's own code that this package was written for")


def is_known_file(home: str) -> bool:
    """Whether this Python module is one of those that the package was written for."""
    if not is_own(home):
        return False
    file = Path(inspect.getfile(sys.modules[home]))
    return _fingerprint(file) == written_for.FINGERPRINTS.get(file.name)


def fingerprints(model_class: type) -> dict[str, str]:
    """For the model's own files and all that they import from their folder, by name."""
    from transformers.dynamic_module_utils import get_relative_import_files

    files = {inspect.getfile(cls) for cls in model_class.__mro__ if is_own(cls.__module__)}
    files |= {imported for file in files for imported in get_relative_import_files(file)}
    return dict(sorted((Path(file).name, _fingerprint(Path(file))) for file in files))


@functools.cache
def _fingerprint(file: Path) -> str:
    """Comments, layout, docstrings and the version of Python don't change it."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        is_scope = isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
        if is_scope and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return hashlib.sha256(ascii(_outline(tree)).encode()).hexdigest()[:12]
