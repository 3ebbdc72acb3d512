"""Which device code a layer could reach.

That tells a layer that silently falls back from one that is plain PyTorch on purpose.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from ...compare.sites import layout_of
from ...compat.torch import is_operator


@dataclass
class DeviceCode:
    triton: set[str] = field(default_factory=set)  # the names of kernels
    compiled: bool = False  # it calls an op of a compiled library
    unimportable: bool = False  # the package is written for Triton, which isn't installed

    def __bool__(self) -> bool:
        return bool(self.triton or self.compiled or self.unimportable)

    def is_among(self, launched: set[str]) -> bool:
        return bool(launched if self.compiled else launched & self.triton)


def reachable_from(layer: type, package: ModuleType) -> DeviceCode:
    """Follow every name that the layer or its Layout mentions, through the package's files."""
    found = DeviceCode()
    seen: dict[object, object] = {}  # holds each object, so that its id isn't used again
    home = package.__name__
    folder = Path(inspect.getfile(package)).parent
    files = [path for path in folder.rglob("*") if path.suffix in (".py", ".so", ".pyd")]
    has_library = any(path.suffix != ".py" for path in files)
    if "triton" not in sys.modules:
        found.unimportable = any(b"@triton.jit" in path.read_bytes() for path in files)

    def ours(name: object) -> bool:
        return str(name).partition(".")[0] == home

    def visit(thing: Any, attributes: frozenset[str] = frozenset()) -> None:
        key = (id(thing), attributes if isinstance(thing, ModuleType) else None)
        if key in seen:
            return
        seen[key] = thing
        kind = type(thing).__module__
        if kind.startswith("triton.runtime") and hasattr(thing, "fn"):
            while not inspect.isfunction(thing):  # under an autotuner, for one
                thing = thing.fn
            found.triton.add(thing.__name__)
        elif is_operator(thing):
            found.compiled |= has_library
        elif isinstance(thing, ModuleType):
            for name in attributes & vars(thing).keys() if ours(thing.__name__) else ():
                visit(vars(thing)[name], attributes)
        elif inspect.isfunction(thing) and ours(thing.__globals__.get("__name__")):
            mentioned, used = _mentions(thing)
            for item in mentioned:
                visit(item, used)
        elif not isinstance(thing, type) or ours(thing.__module__):
            for item in _contents(thing, ours(kind)):
                visit(item, attributes)

    visit(layer)
    visit(layout_of(layer))
    return found


def _mentions(function: Any) -> tuple[list[Any], frozenset[str]]:
    """The objects that a function names, and the attributes that it reads."""
    things = [cell.cell_contents for cell in function.__closure__ or ()]
    attributes = set()
    for code in _with_inner(function.__code__):
        steps = list(dis.get_instructions(code))
        for index, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL":
                things.append(function.__globals__.get(step.argval))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                attributes.add(step.argval)
            elif step.opname == "IMPORT_NAME" and (level := steps[index - 2].argval):
                things += _imported(function, "." * level + step.argval, steps[index - 1].argval)
    return things, frozenset(attributes)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _imported(function: Any, relative: str, names: tuple[str, ...]) -> Iterator[ModuleType]:
    base = resolve_name(relative, function.__globals__["__package__"])
    for name in (base, *(f"{base}.{name}" for name in names)):
        try:
            yield import_module(name)
        except ImportError:  # an attribute, or a file for another machine
            continue


def _contents(thing: Any, of_our_class: bool) -> list[Any]:
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__]
    if isinstance(thing, dict):
        return list(thing.values())
    if isinstance(thing, tuple | list):
        return list(thing)
    if isinstance(thing, partial):
        return [thing.func, *thing.args]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if of_our_class or isinstance(thing, torch.library.CustomOpDef):
        return [type(thing), *getattr(thing, "__dict__", {}).values()]
    return [thing.__wrapped__] if hasattr(thing, "__wrapped__") else []
