"""Writing out an `nn.Sequential`, or a loop over children, so that kernels can span them."""

import ast
import copy
from functools import partial, reduce
from typing import Any

from torch import nn

from ...plan import stock_code as code
from ...plan.stock import kind_of

LONGEST = 32


class Unrolled(ast.NodeTransformer):
    """`forward` is the new code. It equals the old while each of `guards` holds."""

    def __init__(self, forward: ast.FunctionDef, module: nn.Module) -> None:
        self.module, self.guards = module, dict[str, None]()
        self._original = forward
        self.forward = ast.fix_missing_locations(self.visit(copy.deepcopy(forward)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_plain = len(node.args) == 1 and not (node.keywords or type(node.args[0]) is ast.Starred)
        return self._called(node.func, node.args[0]) if is_plain else node

    def _called(self, child: ast.expr, argument: Any) -> Any:
        if ast.unparse(child) != "self" and (children := self._children(child, (nn.Sequential,))):
            return reduce(lambda x, inner: self._called(inner, x), children, argument)
        return ast.Call(child, [argument], [])

    def visit_For(self, node: ast.For) -> Any:
        name = getattr(node.target, "id", "")
        inside = [inner for statement in node.body for inner in ast.walk(statement)]
        everywhere = [n for n in ast.walk(self._original) if getattr(n, "id", None) == name]
        is_plain = (
            not node.orelse
            and not any(isinstance(inner, ast.Break | ast.Continue) for inner in inside)
            and name not in code.names_written(node.body)
            and len(everywhere) == 1 + sum(getattr(inner, "id", None) == name for inner in inside)
        )
        if not (
            is_plain and (children := self._children(node.iter, (nn.Sequential, nn.ModuleList)))
        ):
            return self.generic_visit(node)
        statements = []
        for child in children:
            body = ast.Module(copy.deepcopy(node.body), [])
            code.rewrite(body, partial(_in_place_of, name, child))
            statements += self.visit(body).body
        return statements

    def _children(self, node: ast.expr, kinds: tuple[type, ...]) -> list[ast.expr]:
        source, holder = ast.unparse(node), self._value(node)
        is_self = source == "self" and isinstance(holder, kinds)
        if is_self and type(holder).__iter__ not in (
            nn.Sequential.__iter__,
            nn.ModuleList.__iter__,
        ):
            return []
        if not ((is_self or type(holder) in kinds) and 0 < len(holder) <= LONGEST):
            return []
        if type(holder) is nn.Sequential and not is_self:  # a hook on it would be passed by
            self.guards[f"is_stock({source}, Stock({kind_of(nn.Sequential)}))"] = None
        elif not is_self:
            self.guards[f"type({source}) is nn.ModuleList"] = None
        self.guards[f"len({source}) == {len(holder)}"] = None
        return [code.expression(f"{source}[{index}]") for index in range(len(holder))]

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(id="self"):
                return self.module
            case ast.Attribute(value=owner, attr=name) if isinstance(self._value(owner), nn.Module):
                return getattr(self._value(owner), name, None)
            case ast.Subscript(value=owner, slice=ast.Constant(value=int(index))):
                holder = self._value(owner)
                is_list = isinstance(holder, nn.Sequential | nn.ModuleList)
                return holder[index] if is_list and index < len(holder) else None
        return None


def _in_place_of(name: str, child: ast.expr, node: ast.AST) -> ast.AST | None:
    return copy.deepcopy(child) if getattr(node, "id", None) == name else None
