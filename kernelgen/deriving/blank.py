"""An op with the module's real signature and a reference, whose kernel the author writes."""

import ast
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..plan import stock_code as code
from ..plan.probing import NoMatch
from .code import fresh_name
from .forward import Variables, stock_call
from .op import Parameter, parameter, render
from .printing.reference import SCALAR_TYPES, Example
from .trace.recording import RESERVED
from .trace.values import code_of

# What a reference can import.
_MODULES = {"torch": torch, "F": nn.functional, "nn": nn, "math": math}


@dataclass(frozen=True)
class Blank:
    reference: str
    parameters: Sequence[Parameter]
    returns: str
    position: int | None = None  # of the result that the kernel gives, if there are several

    def files(self, op: str) -> dict[str, str]:
        context = {
            "op": op,
            "parameters": self.parameters,
            "tensors": [p for p in self.parameters if p.is_tensor],
            "scalars": [p for p in self.parameters if not p.is_tensor],
            "numbers": [p for p in self.parameters if p.annotation in ("int", "float")],
            "returns": self.returns,
            "position": self.position,
        }
        names = {name: name for name in ("__init__.py", "kernel.py", "kernel_cuda.py")}
        names["kernel.cu"] = f"cuda/{op}.cu"
        files = {path: render(f"blank/{name}", **context) for name, path in names.items()}
        return {**files, "reference.py": self.reference}


def lifted(
    forward: ast.FunctionDef, globals_: Mapping[str, Any], call: Variables, result: Any, op: str
) -> tuple[ast.FunctionDef, Blank]:
    """Moves the whole forward into a reference that takes the module's attributes as arguments."""
    body = ast.Module(copy.deepcopy(forward.body), [])
    read, written = code.names_read([body]), code.names_written([body])
    for name in read - written - set(call):
        if name in globals_ and _MODULES.get(name) is not globals_[name]:
            raise NoMatch(f"it uses `{name}` from its own file")
    in_place = [n.target for n in ast.walk(body) if isinstance(n, ast.AugAssign)]
    if any(word in ast.unparse(body) for word in ("training", "rand", "dropout")):
        raise NoMatch("its result may be random")
    if code.names_written(in_place) & set(call):
        raise NoMatch("it overwrites an argument")

    values = {name: (name, value) for name, value in call.items() if name in read - {"self"}}
    known = {name: call[name] for name in {"self"} & {*call}}  # modules and configs, by source

    def lift(node: ast.AST) -> ast.AST | None:
        if not (isinstance(node, ast.Attribute) and ast.unparse(node.value) in known):
            return None
        source, value = ast.unparse(node), getattr(known[ast.unparse(node.value)], node.attr, None)
        if hasattr(value, "model_type"):
            known[source] = value
            return None
        if not isinstance(node.ctx, ast.Load) or isinstance(value, nn.Module):
            raise NoMatch(f"it needs `{source}` itself")
        taken = {*RESERVED, *read, *written, *values}
        name = next((n for n, (s, _) in values.items() if s == source), None)
        name = name or fresh_name([node.attr.lstrip("_")], taken)
        values[name] = source, value
        return code.expression(name)

    code.rewrite(body, lift)
    if "self" in code.names_read([body]) or RESERVED & values.keys():
        raise NoMatch("it needs the module itself")
    return _with_op(forward, [], values, ast.unparse(body).split("\n"), result, op)


def after_stock(
    forward: ast.FunctionDef, stock: str, call: Variables, result: Any, op: str
) -> tuple[ast.FunctionDef, Blank]:
    """For any other module. The layer calls the stock forward, and hands the op its result too."""
    position = _position(result)
    first = result if position is None else result[position]
    values: dict[str, tuple[str, Any]] = {"stock_result": ("stock_result", first)}
    if "stock_result" in call:
        raise NoMatch("it has an argument named `stock_result`")
    own = {f"self.{name}": value for name, value in call["self"].named_parameters(recurse=False)}
    for source, value in {**call, **own}.items():
        if isinstance(value, torch.Tensor):
            name = fresh_name([source.removeprefix("self.")], {*RESERVED, *values})
            values[name] = source, nn.Buffer(value.detach())  # the reference doesn't use it yet
    target = "stock_result" if position is None else "stock_result, *others"
    if position:
        raise NoMatch("its first result isn't a floating-point tensor")
    before = [code.statement(f"{target} = {stock_call(forward, stock)}")]
    body = [f"return stock_result.clone()  # your maths goes here: see {stock}.forward"]
    layer, blank = _with_op(forward, before, values, body, first, op)
    if position is not None:
        layer.body[-1] = code.statement(f"{ast.unparse(layer.body[-1])}, *others")
    return layer, blank


def _position(result: Any) -> int | None:
    def is_float(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    if is_float(result):
        return None
    if type(result) is not tuple or not any(map(is_float, result)):
        raise NoMatch("it returns no floating-point tensor")
    return list(map(is_float, result)).index(True)


def _with_op(
    forward: ast.FunctionDef,
    before: list[ast.stmt],
    values: Mapping[str, tuple[str, Any]],
    body: list[str],
    result: Any,
    op: str,
) -> tuple[ast.FunctionDef, Blank]:
    position = _position(result)
    if position is not None and not all(isinstance(item, torch.Tensor) for item in result):
        raise NoMatch("it returns something other than tensors")
    names = sorted(values, key=lambda name: isinstance(values[name][1], SCALAR_TYPES))
    defaults = zip(reversed(forward.args.args), reversed(forward.args.defaults), strict=False)
    optional = {argument.arg for argument, default in defaults if ast.unparse(default) == "None"}
    parameters = [
        Parameter(name, "Optional[Tensor]")
        if values[name][1] is None
        else parameter(name, values[name][1], values[name][0] in optional)
        for name in names
    ]
    returns = "Tensor" if position is None else "tuple[Tensor, ...]"
    example = Example({}, {name: _example(values[name][1]) for name in names})
    context = {"parameters": parameters, "returns": returns, "body": body, "example": example}
    layer = copy.deepcopy(forward)
    layer.body = [*before, code.statement(f"return {op}({', '.join(values[n][0] for n in names)})")]
    text = render("reference.py", op=op, derived=False, **context)
    return layer, Blank(text, parameters, returns, position)


def _example(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return code_of(value).template
    if not value.is_floating_point():
        return f"torch.zeros({list(value.shape)}, dtype={value.dtype})"
    # What is positive in the example may have to be, as the argument of a logarithm does.
    is_positive = value.numel() > 16 and bool((value > 0).all())
    text = (
        f"torch.rand({list(value.shape)}) + 0.5"
        if is_positive
        else f"torch.randn({list(value.shape)})"
    )
    kinds = [kind.__name__ for kind in (nn.Parameter, nn.Buffer) if isinstance(value, kind)]
    return f"nn.{kinds[0]}({text})" if kinds else text
