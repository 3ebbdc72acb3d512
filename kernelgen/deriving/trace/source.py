"""Reading a Python function's source for the tracer."""

import ast
import builtins
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...plan.probing import NoMatch
from .recording import Owner


@dataclass
class Scope:
    """The variables of one function call."""

    globals: Mapping[str, Any]
    variables: dict[str, Any] = field(default_factory=dict)
    # The caller's own values, for names that the traced statements haven't set.
    outside: Mapping[str, Any] = field(default_factory=dict)
    home: type | None = None  # the class that defines the function, for `super()`
    owner: Owner | None = None

    def global_value(self, name: str) -> Any:
        if name in self.globals:
            return self.globals[name]
        if not hasattr(builtins, name):
            raise NoMatch(f"`{name}` isn't defined")
        return getattr(builtins, name)


def scope_of(function: Any, owner: Owner | None = None) -> Scope:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    enclosed = {name: cell.cell_contents for name, cell in cells.items()}
    return Scope({**function.__globals__, **enclosed}, home=enclosed.get("__class__"), owner=owner)


@functools.cache
def body_of(function: Callable[..., Any]) -> list[ast.stmt]:
    """Decorators may change what a function does, so only a bare function is read."""
    name = getattr(function, "__name__", type(function).__name__)
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        raise NoMatch(f"`{name}` isn't a plain Python function")
    try:
        source = textwrap.indent(inspect.getsource(function), " ")
        found = ast.parse(f"if 1:\n{source}").body[0].body[0]  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        found = None
    if not isinstance(found, ast.FunctionDef):
        raise NoMatch(f"the source of `{name}` can't be read")
    return found.body


def changed_in_place(call: ast.expr) -> ast.Name | None:
    """The `x` of `x.mul_(2).add_(1)`."""
    match call:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method.endswith("_"):
            return owner if isinstance(owner, ast.Name) else changed_in_place(owner)
    return None


def without_half_precision_test(statement: ast.stmt) -> list[ast.stmt]:
    """T5's norm and its copies cast a float32 result to the weight's dtype if that has 16 bits.

    If the weight is float32 the cast does nothing, so the test needs no guard.
    """
    match statement:
        case ast.If(
            test=ast.Compare(left=dtype, ops=[ast.In()], comparators=[choices]),
            body=[ast.Assign(value=ast.Call(func=ast.Attribute(attr="to"), args=[target]))],
            orelse=[],
        ) if ast.dump(dtype) == ast.dump(target):
            if set(ast.unparse(choices)[1:-1].split(", ")) == {"torch.float16", "torch.bfloat16"}:
                return statement.body
    return [statement]
