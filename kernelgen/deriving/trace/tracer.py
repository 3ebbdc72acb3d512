"""An interpreter for the Python that modules' forwards are written in, over traced values.

It reads source, where `torch.fx` would run it, because it needs what running loses: the names of
variables, which numbers came from the module, and which branches were taken.
"""

import ast
import functools
import inspect
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2FN

from ...plan.probing import NoMatch
from ...plan.stock import kind_of, stock_as_code
from ...plan.stock_code import names_written
from ..code import Expr
from . import stateful_norms, table, views
from .recording import PURE, TEMPORARY, Method, Owner, Recording, computed
from .source import Scope, body_of, changed_in_place, scope_of, without_half_precision_test
from .values import JOIN, Host, Shape, Traced, code_of
from .values import node as new_node

_OPERATORS: dict[type, tuple[str, str, Any]] = {
    ast.Add: ("add", "{0} + {1}", operator.add),
    ast.Sub: ("sub", "{0} - {1}", operator.sub),
    ast.Mult: ("mul", "{0} * {1}", operator.mul),
    ast.Div: ("div", "{0} / {1}", operator.truediv),
    ast.Pow: ("pow", "{0} ** {1}", operator.pow),
    ast.FloorDiv: ("floor_divide", "{0} // {1}", operator.floordiv),
    ast.Mod: ("remainder", "{0} % {1}", operator.mod),
    ast.MatMult: ("matmul", "{0} @ {1}", operator.matmul),
    ast.BitAnd: ("bitwise_and", "{0} & {1}", operator.and_),
    ast.BitOr: ("bitwise_or", "{0} | {1}", operator.or_),
    ast.Invert: ("bitwise_not", "~{0}", operator.invert),
    ast.USub: ("neg", "-{0}", operator.neg),
    ast.Lt: ("lt", "{0} < {1}", operator.lt),
    ast.LtE: ("le", "{0} <= {1}", operator.le),
    ast.Gt: ("gt", "{0} > {1}", operator.gt),
    ast.GtE: ("ge", "{0} >= {1}", operator.ge),
    ast.Eq: ("eq", "{0} == {1}", operator.eq),
    ast.NotEq: ("ne", "{0} != {1}", operator.ne),
    ast.Is: ("is", "{0} is {1}", operator.is_),
    ast.IsNot: ("is not", "{0} is not {1}", operator.is_not),
    ast.In: ("in", "{0} in {1}", lambda a, b: a in b),
    ast.NotIn: ("not in", "{0} not in {1}", lambda a, b: a not in b),
}
DEEPEST_CALL = 20


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class _Super:
    home: type
    owner: Owner


class Tracer:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._depth = 0

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> Returned | None:
        for written in statements:
            for statement in without_half_precision_test(written):
                if returned := self._statement(statement, scope):
                    return returned
        return None

    def _statement(self, statement: ast.stmt, scope: Scope) -> Returned | None:
        match statement:
            case ast.Return(value=value):
                return Returned(value and self.value(value, scope))
            case ast.Assign(targets=targets, value=value):
                result = self.value(value, scope)
                for target in targets:
                    self._assign(target, result, scope)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self.value(value, scope), scope)
            case ast.AugAssign(target=ast.Name() as target, op=op, value=value):
                old = self.value(target, scope)
                new = self._operate(op, old, self.value(value, scope))
                if isinstance(old, Traced):
                    new = table.in_place(self.recording, old, new)
                self._assign(target, new, scope)
            case ast.If(test=test, body=body, orelse=orelse):
                taken = self.recording.truth(self.value(test, scope))
                returned = self.run(body if taken else orelse, scope)
                if not returned and re.fullmatch(r"\w+ is (not )?None", ast.unparse(test)):
                    self._join(names_written([statement]), scope)
                return returned
            case ast.Assert(test=test) if self.recording.truth(self.value(test, scope)):
                pass
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr(value=value) if changed := changed_in_place(value):
                self._assign(changed, self.value(value, scope), scope)
            case ast.Expr(value=value):
                self.value(value, scope)
            case _:
                kind = ast.unparse(statement).split()[0]
                raise NoMatch(f"it has a `{kind}` statement")
        return None

    def _join(self, names: set[str], scope: Scope) -> None:
        for name in sorted(names):
            value = scope.variables.get(name)
            if isinstance(value, Traced) and not value.node.op.boolean:
                scope.variables[name] = joined = replace(value, node=new_node(JOIN, value.node))
                if self.recording.names.get(value.node) == name:
                    del self.recording.names[value.node]
                self.recording.names[joined.node] = name.lstrip("_").lower()

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope.variables[target.id] = value
            if isinstance(value, Traced | Host) and not TEMPORARY.match(target.id):
                code, name = code_of(value), target.id.lstrip("_").lower()
                if code.args and not code.name and name.isidentifier():
                    code.name = name
                    if isinstance(value, Traced) and value.node.args:
                        self.recording.names.setdefault(value.node, name)
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise NoMatch(f"it assigns to `{ast.unparse(target)}`")
        items, targets = self._items(value), list(target.elts)
        for index, inner in enumerate(targets):
            if isinstance(inner, ast.Starred) and len(items) >= len(targets) - 1:
                end = index + len(items) - len(targets) + 1
                items[index:end], targets[index] = [tuple(items[index:end])], inner.value
        if len(items) != len(targets):
            raise NoMatch(f"it unpacks {len(items)} values into {len(targets)}")
        for inner, item in zip(targets, items, strict=True):
            self._assign(inner, item, scope)

    def _items(self, value: Any) -> list[Any]:
        if not isinstance(value, tuple | list):
            raise NoMatch("it unpacks something that isn't a tuple of its own")
        return list(value)

    def _values(self, nodes: Sequence[ast.expr], scope: Scope) -> tuple[Any, ...]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self._items(self.value(node.value, scope))
            else:
                values.append(self.value(node, scope))
        return tuple(values)

    def value(self, node: ast.expr, scope: Scope) -> Any:
        recording = self.recording
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name) if name in scope.variables:
                return scope.variables[name]
            case ast.Name(id=name) if name in scope.outside:
                return recording.read(name, scope.outside[name])
            case ast.Name(id=name):
                return scope.global_value(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self._values(items, scope)
            case ast.Attribute(value=owner, attr=name):
                return self.attribute(self.value(owner, scope), name)
            case ast.Subscript(value=container, slice=index):
                return self.item(self.value(container, scope), self.value(index, scope))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(end and self.value(end, scope) for end in (lower, upper, step)))
            case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
                return self._operate(op, self.value(a, scope), self.value(b, scope))
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not recording.truth(self.value(operand, scope))
            case ast.UnaryOp(op=op, operand=operand):
                return self._operate(op, self.value(operand, scope))
            case ast.BoolOp(op=op, values=[*first, last]):
                for operand in first:
                    result = self.value(operand, scope)
                    if recording.truth(result) == isinstance(op, ast.Or):
                        return result
                return self.value(last, scope)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return self.value(
                    body if recording.truth(self.value(test, scope)) else orelse, scope
                )
            case ast.Call(func=ast.Name(id="super"), args=[]) if scope.home and scope.owner:
                return _Super(scope.home, scope.owner)
            case ast.Call(func=function, args=args, keywords=keywords):
                callee, kwargs = self.value(function, scope), dict[str, Any]()
                given = self._values(args, scope)
                for keyword in keywords:
                    result = self.value(keyword.value, scope)
                    if not (keyword.arg or isinstance(result, dict)):
                        raise NoMatch("it passes on keyword arguments from outside")
                    kwargs |= {keyword.arg: result} if keyword.arg else result
                return self.call(callee, given, kwargs)
        raise NoMatch(f"`{ast.unparse(node)[:60]}` is Python that the tracer doesn't follow")

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in _OPERATORS:
            raise NoMatch(f"it uses the operator {type(op).__name__}")
        name, template, function = _OPERATORS[type(op)]
        first = operands[0]
        if isinstance(op, ast.Is | ast.IsNot) and operands[1] is None:
            if isinstance(first, Traced):
                self.recording.note_optional(first)
            elif isinstance(first, Owner):
                self.recording.guards.append(Expr(f"{first.source} is not None"))
            if not isinstance(first, Host):
                return function(first, None)
        tensors = [operand for operand in operands if isinstance(operand, Traced)]
        if tensors:
            if all(tensor.node.op.boolean for tensor in tensors):
                name = name.replace("bitwise", "logical")
            return table.call_operator(self.recording, name, template, *operands)
        if isinstance(op, ast.Add) and all(isinstance(operand, tuple) for operand in operands):
            return (*first, *operands[1])
        return computed(template, function, *operands)

    def attribute(self, owner: Any, name: str) -> Any:
        recording = self.recording
        if isinstance(owner, Traced):
            match name:
                case "shape":
                    return recording.shape_of(owner)
                case "ndim":
                    return recording.rank_of(owner)
                case "dtype":
                    return recording.dtype_of(owner)
                case "T" | "mT" if name == "mT" or recording.fixed(recording.rank_of(owner)) == 2:
                    return self._tensor_method(owner, "transpose", -2, -1)
                case "device":
                    return recording.device_of(owner)
            if not callable(getattr(torch.Tensor, name, None)):
                raise NoMatch(f"it reads a tensor's `{name}`")
            return functools.partial(self._tensor_method, owner, name)
        if isinstance(owner, Host):
            if not isinstance(owner.value, torch.finfo):
                raise NoMatch(f"it uses `{name}` of a {type(owner.value).__name__}")
            return computed(f"{{0}}.{name}", lambda value: getattr(value, name), owner)
        if isinstance(owner, _Super):
            function = getattr(super(owner.home, owner.owner.thing), name)
            return Method(getattr(function, "__func__", function), owner.owner)
        thing = owner.thing if isinstance(owner, Owner) else owner
        if not hasattr(thing, name):
            raise NoMatch(f"{getattr(thing, '__name__', type(thing).__name__)} has no `{name}`")
        if not isinstance(owner, Owner):
            return getattr(owner, name)
        defined = inspect.getattr_static(type(thing), name, None)
        if isinstance(defined, staticmethod):
            return defined.__func__
        if inspect.isfunction(defined) and name not in vars(thing):
            return Method(defined, owner)
        return recording.read(f"{owner.source}.{name}", getattr(thing, name))

    def _tensor_method(self, x: Traced, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "dim":
            return self.recording.rank_of(x)
        if name == "size":
            shape, dim = self.recording.shape_of(x), [*args, *kwargs.values()]
            return self.item(shape, dim[0]) if dim else shape
        if name == "to":
            return self._moved(x, [*args, *kwargs.values()])
        return table.call_method(self.recording, name, (x, *args), kwargs)

    def _moved(self, x: Traced, targets: list[Any]) -> Traced:
        """A kernel's tensors share a device, so a move is guarded to be none."""
        for target in targets:
            if isinstance(target, Host) and isinstance(target.value, torch.device):
                self.recording.require_on(target, x)
                continue
            if isinstance(target, Traced):
                self.recording.require_on(self.recording.device_of(target), x)
            x = table.call_method(self.recording, "to", (x, target), {})
        return x

    def item(self, container: Any, index: Any) -> Any:
        if isinstance(container, Traced):
            return views.indexed(container, index)
        if isinstance(index, slice):
            index = slice(*self.recording.fixed((index.start, index.stop, index.step)))
        index = self.recording.fixed(index)
        if isinstance(container, Host) and type(index) is int:
            return computed("{0}[{1}]", operator.getitem, container, index)
        if isinstance(container, Owner) and type(index) is int:
            return self.recording.read(f"{container.source}[{index}]", container.thing[index])
        if container is ACT2FN and index in ACT2FN:  # its entry may be replaced, so it is guarded
            return self.recording.read(f"ACT2FN[{index!r}]", ACT2FN[index])
        try:
            return container[index]
        except (TypeError, LookupError):
            raise NoMatch("it indexes a value that comes from outside") from None

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recording = self.recording
        if isinstance(callee, functools.partial):
            return self.call(callee.func, (*callee.args, *args), {**callee.keywords, **kwargs})
        if getattr(callee, "__self__", None) is self:
            return callee(*args, **kwargs)
        if isinstance(
            callee, nn.Module
        ):  # a global, which `is_stock` watches as it does a function
            return self._inline(type(callee).forward, (callee, *args), kwargs)
        if inspect.ismethod(callee) and isinstance(callee.__self__, nn.Module):
            return self._inline(callee.__func__, (callee.__self__, *args), kwargs)
        if isinstance(callee, Owner):
            stock = stock_as_code(kind=kind_of(type(callee.thing)))
            recording.guards.append(Expr(f"is_stock({callee.source}, {stock})"))
            if type(callee.thing) in stateful_norms.RANKS and len(args) == 1:
                return stateful_norms.call_norm(recording, callee, args[0])
            return self._inline(type(callee.thing).forward, (callee, *args), kwargs, callee)
        if isinstance(callee, Method):
            return self._inline(callee.function, (callee.owner, *args), kwargs, callee.owner)
        if callee is super and len(args) == 2 and isinstance(args[1], Owner):
            return _Super(*args)
        if callee is len and len(args) == 1 and isinstance(args[0], tuple):
            return recording.rank_of(args[0].tensor) if isinstance(args[0], Shape) else len(args[0])
        if callee in (tuple, list) and len(args) == 1:
            return tuple(self._items(args[0]))
        if callee is abs and len(args) == 1 and isinstance(args[0], Traced):
            callee = torch.abs
        if callee in PURE and not kwargs:
            places = ", ".join(f"{{{index}}}" for index in range(len(args)))
            return computed(f"{PURE[callee]}({places})", callee, *args)
        if args and isinstance(args[0], Owner):  # such as `nn.LayerNorm.forward(self, x)`
            return self._inline(callee, args, kwargs, args[0])
        if not inspect.isfunction(callee) or callee.__module__.startswith("torch."):
            return table.call_function(recording, callee, args, kwargs)
        return self._inline(callee, args, kwargs)

    def _inline(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], owner: Any = None
    ) -> Any:
        body = body_of(function)
        if self._depth > DEEPEST_CALL:
            raise NoMatch(f"`{function.__name__}` calls itself")
        try:
            bound = inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise NoMatch(f"its call of `{function.__name__}` is wrong: {error}") from None
        bound.apply_defaults()
        scope = replace(scope_of(function, owner), variables=dict(bound.arguments))
        self._depth += 1
        try:
            returned = self.run(body, scope)
        finally:
            self._depth -= 1
        return returned and returned.value
