"""Splitting nested expressions into steps, watching those run, and joining them again."""

import ast
import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch import nn

from ..compat.torch import version_of
from ..model.nested import tensors_in
from ..model.quiet import quietly
from ..plan import stock_code as code
from ..plan.probing import seeded
from .code import fresh_name
from .trace.recording import TEMPORARY

_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.NamedExpr, ast.comprehension)
_TRANSPARENT = (ast.Attribute, ast.Tuple, ast.keyword, ast.Starred, ast.UnaryOp, ast.Compare)


class Moment(dict[str, Any]):
    """The variables before a step."""

    overwrites = True  # the step changed one of their tensors, or wasn't seen to finish


def steps_of(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The same code, with each inner call or operator in an assignment of its own."""
    steps: list[ast.stmt] = []
    numbers = count()

    def hoisted(node: Any, is_whole: bool = False) -> Any:
        is_step = isinstance(node, ast.Call | ast.BinOp | ast.Subscript)
        if not (is_step or isinstance(node, _TRANSPARENT)) or _is_lookup(node):
            return node
        for name, child in ast.iter_fields(node):
            if name != "slice" and not (name == "func" and isinstance(child, ast.Subscript)):
                parts = list(map(hoisted, child)) if isinstance(child, list) else hoisted(child)
                setattr(node, name, parts)
        if is_whole or not is_step:
            return node
        steps.append(code.statement(f"_part{next(numbers)}_{_label(node)} = {ast.unparse(node)}"))
        return code.expression(_target(steps[-1]))

    for statement in copy.deepcopy(list(body)):
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
        if is_simple and not any(isinstance(node, _CONDITIONAL) for node in ast.walk(statement)):
            statement.value = hoisted(statement.value, is_whole=True)  # type: ignore[attr-defined]
        steps.append(statement)
    return steps


def _is_lookup(node: ast.expr) -> bool:
    """`super()` and arithmetic on sizes stay where they are."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.value, ast.Attribute) and node.value.attr == "shape"
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return name == "super" or name.startswith("math.")


def _label(node: ast.expr) -> str:
    """`gate` for the result of `self.gate_proj(x)`."""
    child = code.own_attribute(node.func) if isinstance(node, ast.Call) else None
    return (child or "").lower().removesuffix("_proj").strip("_") or "hidden"


def _target(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def joined(steps: Sequence[ast.stmt], kept: Sequence[str] = ()) -> list[ast.stmt]:
    """Undoes `steps_of` wherever a temporary goes straight into the next simple statement."""
    result: list[ast.stmt] = []
    for step in reversed(copy.deepcopy(list(steps))):
        name = _target(step)
        reader = result[0] if result and not isinstance(result[0], ast.If) else ast.Pass()
        if TEMPORARY.match(name) and name not in kept and name in code.names_read([reader]):
            _substitute(reader, name, step.value)  # type: ignore[attr-defined]
        else:
            result.insert(0, step)
    return result


def _substitute(tree: ast.AST, name: str, value: ast.expr) -> None:
    code.rewrite(tree, lambda node: value if getattr(node, "id", "") == name else None)


def name_temporaries(forward: ast.FunctionDef) -> None:
    nodes = [node for node in ast.walk(forward) if isinstance(node, ast.Name)]
    taken = {node.id for node in nodes} | {n.arg for n in ast.walk(forward) if type(n) is ast.arg}
    names: dict[str, str] = {}
    for node in nodes:
        if TEMPORARY.match(node.id):
            if node.id not in names:
                label = TEMPORARY.sub("", node.id)
                names[node.id] = fresh_name([label, f"{label}_output"], {*taken, *names.values()})
            node.id = names[node.id]


def read_later(statements: Sequence[ast.stmt]) -> list[str]:
    """The variables whose present values these statements may use."""
    read: set[str] = set()
    for statement in reversed(statements):
        read = (read - {_target(statement)}) | code.names_read([statement])
    return sorted(read)


def can_go_before(statement: ast.stmt, before: Moment, others: Sequence[ast.stmt]) -> bool:
    """Whether a call that a kernel can't do may run before the elementwise steps above it."""
    if not isinstance(statement, ast.Assign) or _may_overwrite(statement, before):
        return False
    targets = [node for target in statement.targets for node in ast.walk(target)]
    return not (
        any(isinstance(node, ast.Subscript | ast.Attribute) for node in targets)
        or code.names_read([statement]) & code.names_written(others)
        or code.names_written([statement]) & (code.names_read(others) | code.names_written(others))
    )


def _may_overwrite(statement: ast.stmt, before: Moment) -> bool:
    """The example can't show it all: dropout works in place only in `train()`."""
    nodes = list(ast.walk(statement))
    children = [getattr(before.get("self"), code.own_attribute(n) or "", None) for n in nodes]
    modules = [m for child in children if isinstance(child, nn.Module) for m in child.modules()]
    return (
        before.overwrites
        or any(isinstance(node, ast.Attribute) and node.attr.endswith("_") for node in nodes)
        or any(isinstance(node, ast.keyword) and node.arg == "inplace" for node in nodes)
        or any(getattr(module, "inplace", False) for module in modules)
    )


def makes_a_tensor(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Whether a step did any work on tensors. A view, or a lookup, does none."""

    def storages(variables: Mapping[str, Any]) -> set[torch.UntypedStorage]:
        return {tensor.untyped_storage() for tensor in tensors_in([*variables.values()])}

    return not storages(after) <= storages(before)


def value_of(test: ast.expr, globals_: Mapping[str, Any], variables: Mapping[str, Any]) -> bool:
    """False if the example fails there, as in `watch_steps`."""
    with suppress(Exception), quietly(), seeded():
        return bool(eval(ast.unparse(test), {**globals_, **variables}))
    return False


def watch_steps(
    steps: Sequence[ast.stmt], globals_: Mapping[str, Any], variables: Mapping[str, Any]
) -> list[Moment]:
    """The variables before each step, as far as the steps run on the example."""
    seen: list[Moment] = []
    versions: list[tuple[torch.Tensor, int]] = []

    def note(found: Mapping[str, Any]) -> None:
        if seen:
            seen[-1].overwrites = any(version_of(tensor) != old for tensor, old in versions)
        seen.append(Moment(found))
        versions[:] = [(tensor, version_of(tensor)) for tensor in tensors_in(found)]

    lines = "".join(f"_note(locals())\n{ast.unparse(step)}\n" for step in steps)
    function = ast.parse(f"def watched({', '.join(variables)}): pass")
    function.body[0].body = ast.parse(lines or "pass").body  # type: ignore[attr-defined]
    namespace = {**globals_, "_note": note}
    exec(compile(function, "<forward>", "exec"), namespace)
    # The example's cache is full by now, which a step may refuse. Later steps then stay in PyTorch.
    with suppress(Exception), quietly(), seeded():
        namespace["watched"](**variables)
    return seen
