"""What the kernels can do of an attention module, and its forward with those steps fused.

The usual attention gets one projection and `split_heads`. Any other keeps its own statements: the
projections of its input are merged, and `rope` stands in for its rotary function.
"""

import ast
import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...model import Call
from ...plan import own_code
from ...plan import stock_code as code
from ...plan.assumptions import relied_on
from ...plan.facts import Facts
from ...plan.launches import in_bfloat16, launches
from ...plan.probing import NoMatch, agreed
from .head import Cut, Head, cut, head_function, match_head
from .rotation import Place, Rotation, Style, match_rotations, place_of

FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
_OURS = {"qkv", "projected", "rope"}  # the names that the fused statements bring
_MAY_BE_SKIPPED = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.comprehension)


@dataclass(frozen=True)
class Attention:
    forward: ast.FunctionDef  # the stock one
    projections: tuple[str, ...]  # the linear layers whose outputs make `qkv`
    rotations: dict[Place, Rotation]
    cut: Cut | None = None  # these two for the usual attention
    head: Head | None = None

    def fused(self, projecting: str, widths: str, head_counts: str) -> ast.FunctionDef:
        """The arguments are code: a statement that makes `qkv` from `{x}`, and its parts' sizes."""
        forward = copy.deepcopy(self.forward)
        project = code.statement(projecting.format(x=forward.args.args[1].arg))
        if self.cut and self.head:
            split = code.statement(_split_heads(self.cut, self.head, head_counts))
            forward.body = copy.deepcopy([*self.cut.kept, project, split, *self.cut.tail])
            return forward
        if self.projections:
            first = next(i for i, line in enumerate(forward.body) if self._projects(line))
            split = code.statement(f"projected = qkv.split({widths}, -1)")
            code.rewrite(forward, self._from_projected)
            forward.body[first:first] = [project, split]
        code.rewrite(forward, self._with_rope)
        return forward

    def assumed(self, facts: Facts, cls: type) -> dict[str, Any]:
        """The settings that the statements which `fused` drops depend on."""
        replaced = [line for line in self.cut.head if line not in self.cut.kept] if self.cut else []
        return relied_on(facts, cls, replaced, self.projections)

    def launches_saved(self, call: Call) -> int:
        if not self.cut:
            rotating = sum(rotation.launches - 1 for rotation in self.rotations.values())
            return rotating + len(self.projections[1:])
        module, args, kwargs = in_bfloat16((call.module, call.args, dict(call.kwargs)))
        return launches(head_function(self.cut, module), module, *args, **kwargs) - 2

    def _projects(self, line: ast.stmt) -> bool:
        return any(code.own_attribute(node) in self.projections for node in ast.walk(line))

    def _from_projected(self, node: ast.AST) -> ast.AST | None:
        if (
            isinstance(node, ast.Call)
            and (name := code.own_attribute(node.func)) in self.projections
        ):
            return code.expression(f"projected[{self.projections.index(name)}]")
        return None

    def _with_rope(self, node: Any) -> ast.AST | None:
        rotation = self.rotations.get(place_of(node))  # type: ignore[arg-type]
        return rotation.replacing(node) if rotation else None


def match_attention(facts: Facts, cls: Any) -> Attention:
    calls = facts.calls_of(cls)
    if not calls or not list(calls[0].module.children()):
        raise NoMatch("the twin never calls it")
    forward = own_code.forward_of(cls)
    if not forward.args.args[1:]:
        raise NoMatch("its forward names no input")
    rotations = match_rotations(forward, calls)
    with suppress(NoMatch):
        parts = cut(forward, dict(calls[0].module.named_children()))
        rotation = rotations.get(place_of(parts.head[-1].value))  # type: ignore[arg-type, attr-defined]
        style = rotation.style if rotation else Style()
        head = agreed([match_head(parts, call, style) for call in calls], "way to q, k and v")
        return Attention(forward, head.projections, rotations, parts, head)
    if not rotations and FUNCTIONS not in code.names_read([forward]):
        raise NoMatch("it calls neither a rotary function nor an attention function", "new", "rope")
    arguments = {argument.arg for argument in forward.args.args}
    if _OURS & (code.names_written([forward]) | arguments) - {"qkv"}:
        raise NoMatch("it has a variable with a name that the fused steps use", "new", "rope")
    modules = [facts.modules[path] for path in facts.paths_by_class[cls]]
    return Attention(forward, _projections(forward, modules), rotations)


def _projections(forward: ast.FunctionDef, modules: list[nn.Module]) -> tuple[str, ...]:
    """The linear layers that every call applies once to the input as it came, if several do."""
    nodes: list[Any] = list(ast.walk(forward))
    if "qkv" in code.names_written([forward]) or any(map(_changes_in_place, nodes)):
        return ()  # autograd forbids changing the parts of a split
    x, named, found = forward.args.args[1].arg, [code.own_attribute(n) for n in nodes], []
    for line in forward.body:
        if x in code.names_written([line]):
            break
        inner = list(ast.walk(line))
        if not isinstance(line, ast.Assign) or any(isinstance(n, _MAY_BE_SKIPPED) for n in inner):
            continue
        for call in (node for node in inner if isinstance(node, ast.Call)):
            name = code.own_attribute(call.func)
            if (
                ast.unparse(call) == f"self.{name}({x})"
                and named.count(name) == 1
                and all(type(getattr(module, str(name), None)) is nn.Linear for module in modules)
            ):
                found.append(str(name))
    biases = {name: {getattr(m, name).bias is not None for m in modules} for name in found}
    alike = ([name for name in found if biases[name] == {bias}] for bias in (False, True))
    most = max(alike, key=len)
    return tuple(most) if most[1:] else ()


def _changes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()):
            return True
        case ast.Call(func=ast.Attribute(attr=name)):
            return name.endswith("_")
    return False


def _split_heads(parts: Cut, head: Head, head_counts: str) -> str:
    arguments = ["qkv", *parts.angles, head_counts]
    if head.norm:
        arguments += [f"self.{name}.weight" for name in head.norms]
        arguments.append(head.norm.eps_of(f"self.{head.norms[0]}"))
    return f"{', '.join(head.results)} = split_heads({', '.join(arguments)}{head.options})"
