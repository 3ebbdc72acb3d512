"""Copies of stock methods, as methods of the layer's Layout."""

import ast
from collections.abc import Sequence
from typing import Any

from ...plan import stock_code as code
from ...plan.probing import NoMatch
from . import fusing

PROVIDED = (
    *("Around", "finish", "normalize", "project_together", "run"),
    *("attend", "attend_with_sinks", "convolve", "rope", "slot_in", "split_heads"),
)
_RESERVED = {*PROVIDED, "around", "file_of", "module", "widths"}
_OF_THE_INPUT = ("shape", "size", "device")  # which a norm doesn't change


def holder_of(cls: Any, method: str) -> type:
    """A class whose `forward` is that method, since `stock_code` reads only a forward."""
    members = {"forward": getattr(cls, method), "__module__": cls.__module__}
    return type(cls.__name__, (), members)


def checked(cls: Any, function: ast.FunctionDef, unhooked: Sequence[str] = ()) -> ast.FunctionDef:
    """`undecorated`, unless the function uses a name that the fused steps need."""
    arguments = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    names = arguments | code.names_written([function]) | code.names_read([function])
    if clashes := _RESERVED & names:
        raise NoMatch(f"it has a variable named `{min(clashes)}`")
    return undecorated(cls, function, unhooked)


def undecorated(
    cls: Any, function: ast.FunctionDef, unhooked: Sequence[str] = ()
) -> ast.FunctionDef:
    """`function`, a copy of `cls.forward`, with the work that the stock decorators did.

    The copy runs only while the children in `unhooked` have no hooks.
    """
    idle = ["auto_docstring", *(f"force_accelerate_hooks({name!r})" for name in unhooked)]
    for decorator in code.definition_of(cls.forward).decorator_list:
        name = ast.unparse(getattr(decorator, "func", decorator))
        if name == "deprecate_kwarg" and isinstance(decorator, ast.Call):
            function.body[:0] = _renaming(decorator, function)
        elif name not in idle and ast.unparse(decorator) not in idle:
            raise NoMatch(f"its forward is decorated with `{name}`")
    return function


def _renaming(decorator: ast.Call, function: ast.FunctionDef) -> list[ast.stmt]:
    """Without this, an argument under its old name would be lost in `**kwargs`."""
    names = [ast.literal_eval(k.value) for k in decorator.keywords if k.arg == "new_name"]
    rest, old = function.args.kwarg, ast.unparse(decorator.args[0])
    declared = {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)}
    if rest is None or not declared & {*names}:
        return []
    return [code.statement(f"{names[0]} = {rest.arg}.pop({old}, {names[0]})")]


def as_step(function: ast.FunctionDef, name: str) -> ast.FunctionDef:
    """A child's fused forward as a static method, which also does the steps around the child."""
    if "super" in code.names_read([function]):
        raise NoMatch("its forward calls `super()`")
    _take_norm(function)
    _take_the_rest(function)
    code.rewrite(function, _self_as_module)
    function.name, function.decorator_list = name, [code.expression("staticmethod")]
    function.args.args = function.args.args[1:]
    function.args.posonlyargs = [ast.arg("module"), ast.arg("around")]
    return function


def _self_as_module(node: ast.AST) -> ast.AST | None:
    is_self = isinstance(node, ast.Name) and node.id == "self"
    return ast.Name("module", ast.Load()) if is_self else None


def _take_norm(function: ast.FunctionDef) -> None:
    x = function.args.args[1].arg
    nodes: list[Any] = list(ast.walk(function))
    harmless = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in _OF_THE_INPUT]
    uses = [read for read in fusing.reads_of(x, function) if read not in harmless]
    calls = [n for n in nodes if fusing.is_call_of(n, "project_together") and uses == n.args[:1]]
    if calls and x not in code.names_written([function]):
        calls[0].args[1] = code.expression("around.norm")
        return
    function.body.insert(0, code.statement(f"{x} = normalize({x}, around.norm)"))


def _take_the_rest(function: ast.FunctionDef) -> None:
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]
    step = _last_step(function.body) if returns == function.body[-1:] else None
    if step is not None and fusing.joined(step) in ([], ["dropout"]):
        own = [keyword.value for keyword in step.args[1].keywords]
        step.args[1] = ast.Call(code.expression("around.after"), own, [])
        return
    for line in returns:
        line.value = code.expression(f"finish(({ast.unparse(line.value)}), around)")  # type: ignore[arg-type]


def _last_step(lines: list[Any]) -> Any:
    """The step that gives the first result, if nothing else reads its output."""
    returned = lines[-1].value
    result = returned.elts[0] if isinstance(returned, ast.Tuple) else returned
    if isinstance(result, ast.Name) and len(fusing.reads_of(result.id, returned)) == 1:
        match lines[-2:-1]:
            case [ast.Assign(targets=[ast.Name(id=name)], value=value)] if name == result.id:
                result = value
    return result if isinstance(result, ast.Call) and fusing.is_step(result) else None
