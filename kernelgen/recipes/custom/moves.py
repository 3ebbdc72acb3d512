"""`--rename` and `--merge`: their conversion rules, and their effect on a forward."""

import ast
from typing import Any

from torch import nn

from ...core.errors import UsageError, suggest
from ...plan import rules
from ...plan import stock_code as code
from ...plan.probing import NoMatch
from ...plan.spec import Request, Rule


def rules_for(stock: nn.Module, request: Request) -> list[Rule]:
    kind = type(stock).__name__
    own = dict(stock.named_parameters(recurse=False))
    children = dict(stock.named_children())
    old = [*request.renames, *(part for parts in request.merges.values() for part in parts)]
    new = [*request.renames.values(), *request.merges]
    for name in old:
        if name not in own and name not in children:
            raise UsageError(f"{kind} has no {name}.", suggest(name, [*own, *children]))
    for name in old + new:
        if (old + new).count(name) > 1 or (name in new and hasattr(stock, name)):
            raise UsageError(f"{name} is in use already in {kind}.", "Use each name once.")

    found = []
    for name, target in request.renames.items():
        found += (
            [Rule((name,), target)] if name in own else rules.moved(children[name], name, target)
        )
    for name, parts in request.merges.items():
        layers = [children.get(part) for part in parts]
        linear = [layer for layer in layers if layer is not None and type(layer) is nn.Linear]
        if linear != layers or len({(p.in_features, p.bias is None) for p in linear}) > 1:
            raise UsageError(
                f"Can't merge {', '.join(parts)}.",
                "Merge linear layers that take the same input, all with a bias or all without.",
            )
        found += rules.merged(stock, parts, name, sizes=f"{name}_sizes")
    return found


def use_new_names(forward: ast.FunctionDef, request: Request) -> None:
    for name, parts in request.merges.items():
        _call_merged(forward, name, parts)
    for node in ast.walk(forward):
        if code.own_attribute(node) in request.renames:
            node.attr = request.renames[node.attr]  # type: ignore[attr-defined]


def _call_merged(forward: ast.FunctionDef, name: str, parts: tuple[str, ...]) -> None:
    """Replace `self.a(x)` and `self.b(x)` with one call of the merged layer and a split."""
    uses = [
        i for i, s in enumerate(forward.body) for n in ast.walk(s) if code.own_attribute(n) in parts
    ]
    inputs = []

    def use_part(node: ast.AST) -> Any:
        if isinstance(node, ast.Call) and (part := code.own_attribute(node.func)) in parts:
            inputs.append(", ".join(map(ast.unparse, [*node.args, *node.keywords])))
            return code.expression(f"{part}_output")
        return None

    code.rewrite(forward, use_part)
    span = forward.body[uses[0] : uses[-1]] if uses else []
    same = len(inputs) == len(uses) >= len(parts) and len(set(inputs)) == 1
    if not same or not inputs[0].isidentifier() or inputs[0] in code.names_written(span):
        raise NoMatch(f"its forward doesn't just call {', '.join(parts)} on one input")
    outputs = ", ".join(f"{part}_output" for part in parts)
    split = f"self.{name}({inputs[0]}).split(self.{name}_sizes, dim=-1)"
    forward.body.insert(uses[0], code.statement(f"{outputs} = {split}"))
