"""A stock class's own `forward` and signature, as code that a package can carry."""

import ast
import builtins
import copy
import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ..templates.package._support.stock_code import fingerprint
from .probing import NoMatch

_PASSED: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*{0}",
    inspect.Parameter.VAR_KEYWORD: "**{0}",
    inspect.Parameter.KEYWORD_ONLY: "{0}={0}",
}


@dataclass(frozen=True)
class InitSignature:
    declared: str  # "config, layer_idx=None"
    passed: str  # "config, layer_idx"


@dataclass(frozen=True)
class Carried:
    """A function's source, with the imports that it needs in its new home."""

    source: str
    imports: tuple[str, ...]
    from_transformers: tuple[str, ...]  # these go under the `HAS_TRANSFORMERS` guard
    stock_import: str  # the one among them for the class itself
    fingerprint: str  # of the stock forward, for `Stock.copied`


def signature_of(function: Callable[..., Any]) -> InitSignature:
    """A method's parameters after `self`, with their defaults and any builtin annotations."""
    # The decorator that registers a class's functions wraps `__init__` without `functools.wraps`.
    enclosed = (
        inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    )
    if inner := next((f for f in enclosed if getattr(f, "__name__", "") == "__init__"), None):
        return signature_of(inner)
    declared, passed = [], []
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        default = parameter.default
        if default is not parameter.empty and not is_literal(default):
            raise NoMatch(f"the default of its `{parameter.name}` can't be written out")
        plain = parameter.annotation in (int, float, bool, str)
        declared.append(parameter if plain else parameter.replace(annotation=parameter.empty))
        passed.append(_PASSED.get(parameter.kind, "{0}").format(parameter.name))
    return InitSignature(str(inspect.Signature(declared))[1:-1], ", ".join(passed))


def is_importable(cls: type) -> bool:
    return cls.__module__.startswith(("transformers.", "torch."))


def require_importable(cls: type) -> None:
    if not is_importable(cls):
        raise NoMatch("it is the model's own code, which a package can't import")


def definition_of(function: Any) -> ast.FunctionDef:
    """A new tree of the function's source, at whatever depth that is indented."""
    source = inspect.getsource(inspect.unwrap(function))
    tree = ast.parse("if 1:\n" + textwrap.indent(source, " "))
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


def forward_of(cls: Any, own_code: bool = False) -> ast.FunctionDef:
    """`cls.forward`, without decorators, docstring or annotations that need other imports."""
    if not own_code:
        require_importable(cls)
    forward = bare_definition(cls.forward, cls.__name__)
    forward.name = "forward"
    if owner_of(cls) is not cls and "super" in names_read([forward]):
        raise NoMatch("its forward is inherited and calls `super()`")
    return forward


def owner_of(cls: Any) -> Any:
    """The class that defines its `forward`."""
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def bare_definition(function: Any, class_name: str = "") -> ast.FunctionDef:
    definition = definition_of(function)
    definition.decorator_list = []
    if ast.get_docstring(definition) is not None:
        definition.body = definition.body[1:] or [ast.Pass()]
    return portable(definition, class_name)


def function_of(function: Any) -> ast.FunctionDef:
    """A plain function's definition, which has to be all that a call of it runs."""
    require_source(function)
    if hasattr(function, "__wrapped__"):
        raise NoMatch(f"a decorator decides what `{function.__name__}` runs")
    return bare_definition(function)


def require_source(function: Any) -> None:
    if not inspect.isfunction(function) or fingerprint(function) is None:
        raise NoMatch(f"`{getattr(function, '__name__', 'it')}` isn't written with `def` in a file")


def scope_of(function: Any) -> dict[str, Any]:
    """Its globals, and the variables that it encloses."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}


def portable(definition: Any, class_name: str = "") -> Any:
    """`class_name` is that of the class which a method is about to leave."""
    return ast.fix_missing_locations(_Portable(class_name).visit(definition))


def import_of(value: ModuleType, name: str) -> str:
    package, _, module = value.__name__.rpartition(".")
    line = f"from {package} import {module}" if package else f"import {module}"
    return line if module == name else f"{line} as {name}"


def carry(cls: Any, forward: ast.FunctionDef, provided: Iterable[str] = ()) -> Carried:
    """`forward` as text. `provided` names the functions that the package itself supplies.

    It reads the stock file's globals from that module at each call, as the stock code does.
    """
    forward = copy.deepcopy(forward)
    function = inspect.unwrap(cls.forward)
    arguments = {node.arg for node in ast.walk(forward) if isinstance(node, ast.arg)}
    known = {*arguments, *names_written([forward]), *vars(builtins), *provided, cls.__name__}
    stock_import = f"from {cls.__module__} import {cls.__name__}"
    imports, guarded = {"import torch"}, {stock_import}
    package, _, home = function.__module__.rpartition(".")
    in_home = set()
    for name in names_read([forward]) - known:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and not value.__name__.startswith("transformers"):
            imports.add(import_of(value, name))
        elif value is not None and is_importable(cls):
            in_home.add(name)
            guarded.add(f"from {package} import {home}")

    def qualified(node: ast.AST) -> ast.AST | None:
        is_global = isinstance(node, ast.Name) and node.id in in_home
        return expression(f"{home}.{ast.unparse(node)}") if is_global else None

    rewrite(forward, qualified)
    source = ast.unparse(ast.fix_missing_locations(forward))
    lines = tuple(sorted(imports)), tuple(sorted(guarded))
    return Carried(source, *lines, stock_import, str(fingerprint(cls.forward)))


def runnable(cls: Any, forward: ast.FunctionDef, **provided: Any) -> Callable[..., Any]:
    """A changed copy of `cls.forward` as a function, with the globals of the stock one."""
    scope = {**inspect.unwrap(cls.forward).__globals__, **provided}
    exec(ast.unparse(forward), scope)
    return scope[forward.name]


def names_read(nodes: Iterable[ast.AST]) -> set[str]:
    updated = {
        inner.target.id
        for node in nodes
        for inner in ast.walk(node)
        if isinstance(inner, ast.AugAssign) and isinstance(inner.target, ast.Name)
    }
    return _names(nodes, ast.Load) | updated


def names_written(nodes: Iterable[ast.AST]) -> set[str]:
    return _names(nodes, ast.Store)


def own_attribute(node: ast.AST) -> str | None:
    """`name`, if the node is `self.name`."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return name
    return None


def statement(code: str) -> ast.stmt:
    return ast.parse(code).body[0]


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def rewrite(tree: ast.AST, change: Callable[[ast.AST], ast.AST | None]) -> None:
    """Replace, innermost first, each node for which `change` returns another."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            return change(node) or node

    Rewriter().visit(tree)


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    found = (inner for node in nodes for inner in ast.walk(node))
    return {n.id for n in found if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def is_literal(value: object) -> bool:
    if isinstance(value, torch.dtype):  # layers.py imports torch
        return True
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, RuntimeError):
        return False


class _Portable(ast.NodeTransformer):
    def __init__(self, class_name: str) -> None:
        self.class_name = class_name

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = self._plain(node.returns)
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = self._plain(node.annotation)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if node.value is None:
            return None
        return ast.Assign([node.target], self.visit(node.value), lineno=node.lineno)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self.class_name and node.attr.startswith("__") and not node.attr.endswith("__"):
            node.attr = f"_{self.class_name.lstrip('_')}{node.attr}"  # as Python reads it there
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self.class_name and ast.unparse(node) == "super()":
            return expression(f"super({self.class_name}, self)")
        return self.generic_visit(node)

    @staticmethod
    def _plain(annotation: ast.expr | None) -> ast.expr | None:
        if annotation is None or isinstance(annotation, ast.Constant):
            return None
        return annotation if names_read([annotation]) <= {"torch", *vars(builtins)} else None
