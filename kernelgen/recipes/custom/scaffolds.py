"""Layers whose kernel the author writes, from the most complete starting point to the least."""

import ast
import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from ...core.files import read_tree
from ...core.paths import PACKAGE_TEMPLATE
from ...deriving.blank import Blank, after_stock, lifted
from ...deriving.forward import rewrite, stock_call
from ...deriving.layer import LayerCode, Stock, in_folder, traced_statements
from ...model import Call
from ...plan import stock_code as code
from ...plan.compiling import compiles_whole
from ...plan.probing import NoMatch

_REFERENCE_FIRST = "`{op}` runs its PyTorch reference and then copies the result"
_STOCK_FIRST = "The layer runs the stock forward, and `{op}` copies the result"
_SLOWER = ", so it is slower than stock until you write the kernel."


def scaffolds(stock: Stock, op: str, can_call_stock: bool) -> Iterator[LayerCode]:
    forward, name, (call, *_) = stock.forward, stock.name, stock.variables
    result = stock.calls[0].output
    if not stock.is_decorated:
        with suppress(NoMatch):
            found = rewrite(forward, stock.globals, stock.variables, op, name * can_call_stock)
            blanks = {
                each: Blank(s.reference(each, False), s.parameters, s.returns, s.position)
                for each, s in found.stretches.items()
            }
            scaffold = _with_blanks(found.forward, blanks, _REFERENCE_FIRST)
            yield replace(scaffold, traced=traced_statements(found))
        with suppress(NoMatch):
            layer, blank = lifted(forward, stock.globals, call, result, op)
            yield _with_blanks(layer, {op: blank}, _REFERENCE_FIRST)
    if can_call_stock:
        with suppress(NoMatch):
            layer, blank = after_stock(forward, name, call, result, op)
            scaffold = _with_blanks(layer, {op: blank}, _STOCK_FIRST)
            yield replace(scaffold, copies_forward=False, traced=())

    layer = copy.deepcopy(forward)
    if stock.is_decorated and can_call_stock:
        layer.body = [code.statement(f"return {stock_call(forward, name)}")]
    _wire_in(layer, op, stock.calls)
    note = _STOCK_FIRST.format(op=op) + _SLOWER
    compiles = compiles_whole(stock.calls[0])
    yield LayerCode(layer, {op: None}, _starter_named(op), compiles, (note,), traced=())


def _with_blanks(forward: ast.FunctionDef, blanks: dict[str, Blank], how: str) -> LayerCode:
    files = {
        p: t for op, blank in blanks.items() for p, t in in_folder(op, blank.files(op)).items()
    }
    notes = tuple(how.format(op=op) + _SLOWER for op in blanks)
    # `torch.compile` can't trace a backward that calls autograd.
    return LayerCode(forward, {op: [{}] for op in blanks}, files, False, notes)


def _starter_named(op: str) -> dict[str, str]:
    return {
        f"{op}/{path.replace('starter', op)}": content.decode().replace("starter", op)
        for path, content in read_tree(PACKAGE_TEMPLATE / "starter").items()
    }


def _wire_in(forward: ast.FunctionDef, op: str, calls: Sequence[Call]) -> None:
    """Pass the forward's result through the op, or an input if the result is no float tensor."""
    last = forward.body[-1]
    if isinstance(last, ast.Return) and last.value is not None:
        if all(_is_float(call.output) for call in calls):
            last.value = code.expression(f"{op}({ast.unparse(last.value)})")
            return
        if isinstance(last.value, ast.Tuple) and all(_is_float(c.output[0]) for c in calls):
            last.value.elts[0] = code.expression(f"{op}({ast.unparse(last.value.elts[0])})")
            return
    signature = inspect.signature(calls[0].module.forward)
    given = [signature.bind(*call.args, **call.kwargs).arguments for call in calls]
    floats = [name for name in given[0] if all(_is_float(g.get(name)) for g in given)]
    if not floats:
        raise NoMatch("it neither takes nor returns a floating-point tensor")
    forward.body.insert(0, code.statement(f"{floats[0]} = {op}({floats[0]})"))


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
