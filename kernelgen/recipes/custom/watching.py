"""The code that a kernel's maths came from, as paths that the package looks at on every call."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ...plan import stock_code as code
from ...templates.package._support.original_code import found_at, marks


def watched(module: nn.Module, traced: Iterable[ast.AST] | None = None) -> str:
    """`Stock.code`, as code: its `forward`, and all that the `traced` statements can reach.

    What a layer still calls needs no watching, and a new release of it changes nothing.
    """
    paths: dict[str, Any] = {"forward": type(module).forward}
    read = {paths["forward"]}
    waiting = [("forward", _body(paths["forward"]) if traced is None else list(traced))]
    for home, statements in waiting:  # which grows
        for path in _named(module, home, statements):
            paths[path] = value = found_at(module, path)
            if _is_inlined(value) and value not in read:
                read.add(value)
                waiting.append((path, _body(value)))
    return f"Watched({ {path: marks(value) for path, value in paths.items()} })"


def _is_inlined(value: Any) -> bool:
    """Whether the tracer would read it. It knows torch's functions by heart."""
    is_plain = isinstance(value, FunctionType) and not hasattr(value, "__wrapped__")
    return is_plain and (value.__name__ == "forward" or not value.__module__.startswith("torch."))


def _body(function: Any) -> list[ast.AST]:
    with suppress(OSError, TypeError, SyntaxError, StopIteration):  # nor could the tracer read it
        return list(code.definition_of(function).body)
    return []


def _named(module: nn.Module, home: str, statements: list[ast.AST]) -> Iterator[str]:
    function = found_at(module, home)
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    outside = {*function.__globals__, *function.__code__.co_freevars} - own
    nodes = [node for statement in statements for node in ast.walk(statement)]
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    supers = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "super"]
    inner |= {argument for call in supers for argument in call.args}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield from _methods(module, node)
        if isinstance(node, ast.Name | ast.Attribute) and node not in inner:
            first, *rest = ast.unparse(node).split(".")
            if first in outside:
                yield from _along(module, f"{home}.{first}", rest)


def _along(module: nn.Module, path: str, names: list[str]) -> Iterator[str]:
    """`F.gelu` is watched as a function, and `TABLE.get` as a table."""
    for name in names:
        value = found_at(module, path)
        is_holder = isinstance(value, ModuleType | type) or hasattr(value, "__dict__")
        if not (is_holder and name.isidentifier()) or isinstance(value, FunctionType):
            break
        if inspect.ismethod(getattr(value, name, None)):  # it may read any of its object's values
            yield path
        path += f".{name}"
    yield path
    if isinstance(found_at(module, path), nn.Module):
        yield f"{path}.forward"


def _methods(module: nn.Module, node: ast.Attribute) -> Iterator[str]:
    """Each method of that name, since a variable may hold the module or any part of it."""
    owner = ast.unparse(node.value)
    parts = [("", module)] if owner.startswith(("self", "super(")) and "." not in owner else None
    for path, part in parts or module.named_modules():
        bases = [b for b in type(part).__mro__ if node.attr in vars(b) and b is not nn.Module]
        if bases and inspect.isroutine(getattr(bases[0], node.attr)):
            for steps in range(len(bases) if owner.startswith("super(") else 1):
                yield f"{path}.{node.attr}{'^' * steps}".lstrip(".")
