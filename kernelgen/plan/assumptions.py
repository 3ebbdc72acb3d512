"""The settings that stock code depends on, which a kernel that replaces it takes for granted.

A recipe matches what a module computes for this config. A sibling model may take another branch,
and a user may change a setting, so each one goes in the kernel's `Stock`.
"""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import inf
from typing import Any

from torch import Tensor, nn

from ..templates.package._support.assumptions import value_at
from .chain import Chain
from .facts import Facts
from .stock_code import definition_of, names_read, names_written

_SCALARS = (bool, float, str, type(None))


def relied_on(
    facts: Facts,
    cls: Any,
    statements: Sequence[ast.stmt] | None = None,
    handled: Iterable[str | None] = (),
    named: str = "",
) -> dict[str, Any]:
    """The values that `statements` of `cls.forward` read from the module, for `require_values`.

    The default is the whole forward. `handled` are the attributes that the kernel reads itself.
    With `named`, only the instances that their parent calls by that name count.
    """
    nodes = _with_methods(cls, _body(cls.forward) if statements is None else statements)
    return _observed(_instances(facts, cls, named), _paths(nodes, "self"), handled)


def wiring(facts: Facts, chain: Chain) -> dict[str, Any]:
    """The parent's values that decide how the fused modules are called, or what uses them."""
    body = _body(chain.parent_class.forward)  # type: ignore[attr-defined]
    nodes = [node for line in body for node in ast.walk(line)]
    outputs = names_written(
        node
        for node in nodes
        if isinstance(node, ast.Assign) and set(_paths([node], "self")) & set(chain.names[:-1])
    )
    tests = [
        node.test
        for node in nodes
        if isinstance(node, ast.If | ast.IfExp)
        and (set(_paths([node], "self")) & set(chain.names) or _passes_on(node, outputs))
    ]
    parents = _instances(facts, chain.parent_class)
    children = {name for parent in parents for name, _ in parent.named_children()}
    return _observed(parents, _paths(tests, "self"), children)


def arguments_relied_on(
    cls: Any, calls: Sequence[dict[str, Any]], handled: Collection[str]
) -> dict[str, Any]:
    """For a Layout that doesn't run the stock `__init__`: the arguments that it would ignore."""
    body = _body(cls.__init__)
    paths = [
        path
        for name in calls[0]
        if name in names_read(body) and name not in ("self", "device", "dtype")
        for path in (name, *(f"{name}.{field}" for field in _paths(body, name)))
    ]
    return _values(calls, [path for path in paths if path not in handled])


def _instances(facts: Facts, cls: type, named: str = "") -> list[nn.Module]:
    """The twin's too, because the Layout is first built there."""
    found = [*facts.modules.items(), *facts.twin.model.named_modules()]
    return [m for path, m in found if type(m) is cls and named in ("", path.rpartition(".")[2])]


def _observed(
    modules: Sequence[nn.Module], paths: Iterable[str], handled: Iterable[str | None]
) -> dict[str, Any]:
    """A handled `dropout.p` covers the child `dropout`, but `config.p` doesn't cover `config`."""
    names = {"training", *filter(None, handled)}
    names |= {name.partition(".")[0] for name in names} - {"config"}
    return _values(modules, [p for p in paths if not names & {p, p.partition(".")[0]}])


def _values(owners: Sequence[Any], paths: Iterable[str]) -> dict[str, Any]:
    values = {}
    for path in sorted(set(paths)):
        if any(_is_no_setting(owner, path) for owner in owners):
            continue
        seen = [value_at(owner, path) for owner in owners]
        if path != "layer_idx" and all(map(_is_setting, seen)):
            distinct = list(dict.fromkeys(_Infinite(v) if v in (inf, -inf) else v for v in seen))
            values[path] = distinct if len(distinct) > 1 else distinct[0]
    return values


def _is_no_setting(owner: Any, path: str) -> bool:
    """Whether it is a tensor, a class or a method. A function that an instance holds is neither."""
    *outer, name = path.split(".")
    for part in outer:
        owner = owner.get(part) if isinstance(owner, dict) else getattr(owner, part, None)
    value = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    if not callable(value) or isinstance(value, nn.Module):
        return isinstance(value, Tensor)
    return isinstance(value, type) or name not in getattr(owner, "__dict__", ())


def _is_setting(value: Any) -> bool:
    """An integer above 1 is taken for a size, which a kernel reads from its tensors."""
    return value <= 1 if type(value) is int else type(value) in _SCALARS and value == value


class _Infinite(float):
    def __repr__(self) -> str:
        return f'float("{float(self)}")'


def _passes_on(branch: ast.If | ast.IfExp, outputs: set[str]) -> bool:
    """Whether the branch gives one of `outputs` another name, as in `residual = normed`."""
    values = [node.value for node in ast.walk(branch) if isinstance(node, ast.Assign)]
    values += [branch.body, branch.orelse] if isinstance(branch, ast.IfExp) else []
    return any(isinstance(value, ast.Name) and value.id in outputs for value in values)


def _paths(nodes: Iterable[ast.AST], root: str) -> Iterator[str]:
    """`a.b` for each `root.a.b` and `getattr(root.a, "b")` in the code."""
    for node in nodes:
        if path := _path(node, root):
            yield path
        else:
            yield from _paths(ast.iter_child_nodes(node), root)


def _path(node: ast.AST, root: str) -> str | None:
    match node:
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Call(
                func=ast.Name(id="getattr" | "hasattr"),
                args=[owner, ast.Constant(value=str(name)), *_],
            )
        ):
            if isinstance(owner, ast.Name):
                return name if owner.id == root else None
            return (outer := _path(owner, root)) and f"{outer}.{name}"
    return None


def _with_methods(cls: type, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements, and those of each method of `cls` that they call, however indirectly."""
    found, seen = list(statements), set(dir(nn.Module))
    for line in found:
        for name in sorted(set(_paths([line], "self")) - seen):
            seen.add(name)
            if inspect.isfunction(method := getattr(cls, name, None)):
                found += _body(method)
    return found


def _body(function: Any) -> list[ast.stmt]:
    try:
        return definition_of(function).body
    except (OSError, TypeError, StopIteration):  # it has no source, or is a lambda
        return []
