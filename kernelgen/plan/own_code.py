"""Planning for a model's own code. The package's side is `_support/own_code.py`."""

import ast
import builtins
import copy
import inspect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.paths import PACKAGE_TEMPLATE
from ..templates.package._support.own_code import fingerprints, is_own
from ..templates.package._support.stock_code import code_of
from . import stock_code as code
from .facts import Facts, NoModel
from .probing import NoMatch

WRITTEN_FOR = "_support/written_for.py"
ONLY_THIS_CODE = (
    "The kernels are for the model's own code as it was when they were written. If that code "
    "changes, the stock model runs, with a warning, until `kernelgen update` is run."
)


def record_of(facts: Facts) -> dict[str, str]:
    """The package's file of fingerprints, by its path, if the model has code of its own."""
    if isinstance(facts, NoModel) or not (found := fingerprints(facts.source.model_class)):
        return {}
    empty = (PACKAGE_TEMPLATE / WRITTEN_FOR).read_text(encoding="utf-8")
    return {WRITTEN_FOR: empty.replace("= {}", f"= {found!r}")}


def is_models_own(cls: type) -> bool:
    return is_own(cls.__module__)


def why_unknown(facts: Facts, cls: type) -> str | None:
    """For a model's own class whose code a package couldn't tell from other code, the reason."""
    if not is_models_own(cls):
        return None
    if Path(inspect.getfile(cls)).name not in fingerprints(facts.source.model_class):
        return "its code is another model's, which this one doesn't import"
    foreign = code_of(cls, ("forward",)).replaced
    return foreign and f"a package couldn't tell whether its `{foreign.split('.')[-1]}` has changed"


def require_reachable(facts: Facts, cls: type) -> None:
    """A package has to import the class, or else to have the fingerprint of its code."""
    if not is_models_own(cls):
        code.require_importable(cls)
    elif reason := why_unknown(facts, cls):
        raise NoMatch(reason)


def key_for(facts: Facts, cls: type) -> str:
    """A model's own class may have a name as short as `Block`, which many others contain."""
    return f"^{cls.__name__}$" if is_models_own(cls) else facts.key_for(cls)


def forward_of(cls: Any) -> ast.FunctionDef:
    """`stock_code.forward_of`, for a model's own class too if `carry` can copy its forward."""
    if not is_models_own(cls):
        return code.forward_of(cls)
    function = inspect.unwrap(cls.forward)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise NoMatch("its forward isn't a plain method")
    forward = code.forward_of(cls, own_code=True)
    defaults = [*forward.args.defaults, *filter(None, forward.args.kw_defaults)]
    outside = {*function.__code__.co_freevars} - {"__class__"}
    outside |= code.names_read(defaults) - {"torch", *vars(builtins)}
    for node in ast.walk(forward):
        match node:
            case ast.Global(names=names):
                outside |= {*names}
            case ast.ImportFrom(names=aliases) | ast.Import(names=aliases):
                outside |= {alias.name for alias in aliases}
    if outside:
        raise NoMatch(f"its forward uses `{min(outside)}` in a way that a copy can't")
    return forward


def carry(
    cls: Any, function: ast.FunctionDef, provided: Iterable[str], method: str = "forward"
) -> code.Carried:
    """`stock_code.carry`. A copy of a model's own `method` reaches its globals by `file_of`."""
    if not is_models_own(cls):
        return code.carry(cls, function, provided)
    function, stock = copy.deepcopy(function), inspect.unwrap(cls.forward)
    nodes = list(ast.walk(function))
    local = {*stock.__code__.co_varnames, *stock.__code__.co_cellvars, *provided}
    local |= code.names_written([function]) | {n.arg for n in nodes if isinstance(n, ast.arg)}
    local |= {"staticmethod", *vars(builtins).keys() - stock.__globals__.keys()}
    if getattr(stock.__globals__.get("torch"), "__name__", "torch") == "torch":
        local.add("torch")
    module = (function.args.posonlyargs or function.args.args)[0].arg
    file = f"file_of({module})" if method == "forward" else f"file_of({module}, {method!r})"

    def qualified(node: Any) -> ast.AST | None:
        is_global = isinstance(node, ast.Name) and node.id not in local
        return code.expression(f"{file}.{node.id}") if is_global else None

    code.rewrite(function, qualified)
    carried = code.carry(cls, function, [*local, "file_of"])
    return replace(carried, from_transformers=(), stock_import="")
