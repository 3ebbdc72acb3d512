"""Moving a person's `forward` or function to `layers.py`, which can't import their file."""

import ast
import builtins
import copy
import inspect
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch

from ...model.original.importing import is_own
from ...plan import stock_code as code
from ...plan.probing import NoMatch

_EVERYWHERE = {"torch", *sys.stdlib_module_names}
_IN_GUARDS = {"math": math, "nn": torch.nn, "torch": torch}  # whether or not the file imports them


@dataclass
class Moved:
    source: str = ""
    imports: set[str] = field(default_factory=lambda: {"import torch"})
    optional: set[str] = field(default_factory=set)  # imports of libraries that a user may lack
    helpers: dict[str, str] = field(default_factory=dict)  # definitions, by name
    _meanings: dict[str, Any] = field(default_factory=dict)


def moved_forward(cls: Any, forward: ast.FunctionDef, provided: Iterable[str]) -> Moved:
    """It reads its file's names through the module at each call, so helpers are never copied."""
    moved, function = Moved(), inspect.unwrap(cls.forward)
    forward, scope = _prepared(forward, function), _IN_GUARDS | code.scope_of(function)
    owner = code.owner_of(cls).__name__
    theirs = {}
    for name in _free_names(forward, scope) - set(provided):
        if isinstance(value := scope.get(name), ModuleType) and _is_everywhere(value.__name__):
            moved.imports.add(code.import_of(value, name))
        elif name == owner:
            theirs[name] = f"base_named(self, {name!r})"
        else:
            theirs[name] = f"its_global(self, {name!r})"

    def looked_up(node: ast.AST) -> ast.AST | None:
        is_theirs = isinstance(node, ast.Name) and node.id in theirs
        return code.expression(theirs[ast.unparse(node)]) if is_theirs else None

    code.rewrite(forward, looked_up)
    moved.source = ast.unparse(ast.fix_missing_locations(forward))
    return moved


def moved_function(function: Any, definition: ast.FunctionDef, provided: Iterable[str]) -> Moved:
    """A package's function runs where its owner's files aren't, so it takes along what it uses."""
    moved = Moved(_meanings={definition.name: function})
    moved.source = _with_needs(moved, function, definition, set(provided))
    return moved


def _with_needs(moved: Moved, function: Any, tree: ast.FunctionDef, provided: set[str]) -> str:
    tree, scope = _prepared(tree, function), _IN_GUARDS | code.scope_of(function)
    free = _free_names(tree, scope) - provided

    def unqualified(node: ast.AST) -> ast.AST | None:
        """`helpers.swish` becomes `swish`."""
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in free:
            home = scope.get(ast.unparse(node.value))
            if isinstance(home, ModuleType) and is_own(home.__name__):
                name = f"{ast.unparse(node.value)}_{node.attr}"
                scope[name] = getattr(home, node.attr)
                free.add(name)
                return code.expression(name)
        return None

    code.rewrite(tree, unqualified)
    for name in sorted(free & code.names_read([tree]) & scope.keys()):
        _bring(moved, name, scope[name])
    return ast.unparse(ast.fix_missing_locations(tree))


def _bring(moved: Moved, name: str, value: Any) -> None:
    if name in moved._meanings:
        if moved._meanings[name] is not value:
            raise NoMatch(f"`{name}` means two things in the files that it uses")
        return
    moved._meanings[name] = value
    home = value.__name__ if isinstance(value, ModuleType) else _home_of(value)
    if code.is_literal(value):
        moved.helpers[name] = f"{name} = {value!r}"
    elif home and not is_own(home):
        line = code.import_of(value, name) if inspect.ismodule(value) else _from(home, value, name)
        (moved.imports if _is_everywhere(home) else moved.optional).add(line)
    elif isinstance(value, FunctionType):
        definition = code.function_of(value)
        definition.name = name
        moved.helpers[name] = _with_needs(moved, value, definition, set())
    else:
        raise NoMatch(f"a package can't carry its `{name}`: pass that as an argument")


def _home_of(value: Any) -> str | None:
    """A module that has it under its own name."""
    homes = ["torch", "torch.nn.functional", getattr(value, "__module__", None)]
    name = getattr(value, "__name__", "")
    return next((h for h in homes if h and getattr(sys.modules.get(h), name, None) is value), None)


def _from(home: str, value: Any, name: str) -> str:
    return f"from {home} import {value.__name__}" + f" as {name}" * (name != value.__name__)


def _is_everywhere(module: str) -> bool:
    return module.partition(".")[0] in _EVERYWHERE


def _free_names(tree: ast.FunctionDef, scope: Any) -> set[str]:
    nodes = list(ast.walk(tree))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)} | code.names_written([tree])
    local |= {node.name for node in nodes[1:] if isinstance(node, ast.FunctionDef)}
    local |= {(n.asname or n.name).partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    local |= {node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name}
    return code.names_read([tree]) - local - (vars(builtins).keys() - scope.keys())


def _prepared(tree: ast.FunctionDef, function: Any) -> ast.FunctionDef:
    """A copy, with the values of its defaults in place of any names of its file."""
    tree, scope = copy.deepcopy(tree), code.scope_of(function)
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            raise NoMatch(f"it assigns to `{node.names[0]}`, a variable outside it")
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [a.name for a in node.names] if isinstance(node, ast.Import) else [node.module]
            if getattr(node, "level", 0) or not all(_is_everywhere(str(n)) for n in names):
                raise NoMatch(f"it has `{ast.unparse(node)}` inside: move that to the file's top")

    def written_out(default: Any, value: Any) -> Any:
        homes = [scope.get(name) for name in code.names_read([default] if default else [])]
        if all(isinstance(home, ModuleType) and _is_everywhere(home.__name__) for home in homes):
            return default
        if not code.is_literal(value):
            raise NoMatch(f"its default `{ast.unparse(default)}` can't be written out")
        return code.expression(repr(value))

    given, by_name = tree.args, function.__kwdefaults__ or {}
    given.defaults = list(map(written_out, given.defaults, function.__defaults__ or ()))
    values = [by_name.get(argument.arg) for argument in given.kwonlyargs]
    given.kw_defaults = list(map(written_out, given.kw_defaults, values))
    return tree
