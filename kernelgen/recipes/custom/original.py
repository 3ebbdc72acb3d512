"""`--from`: a layer for a class in a person's own code, or a function for a function of theirs."""

import ast
import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...core.card import Use
from ...core.errors import Refused
from ...deriving.forward import stock_call
from ...deriving.layer import LayerCode, Stock, derive_layer, op_name
from ...plan import stock_code as code
from ...plan.names import package_name
from ...plan.probing import NoMatch
from ...plan.spec import KernelSpec, Recipe, Request
from ...templates.package._support.stock_code import code_of
from .carrying import moved_forward, moved_function
from .scaffolds import scaffolds
from .unrolling import Unrolled
from .watching import watched

_WATCHED = (
    "`{layer}` is for `{stock}` as it was written. If that code changes, or a helper or a constant "
    "that a kernel took its maths from, the class's own `forward` runs, with one warning."
)
_COPIED = "`{stock}` is a copy, so it doesn't follow later changes to the original function."


def plan_original(recipe: Recipe, request: Request) -> Iterator[KernelSpec]:
    original = request.original
    assert original and request.name
    derives = recipe.name == "derived"
    try:
        # A kernel's launch settings may depend on the true sizes.
        stock = Stock.of_original(original, (derives and original.full) or original.small)
        layer = original.name if stock.is_function else request.name
        op = op_name(request.name, stock.forward, [layer, "its_global", "base_named", "kernelize"])
        if derives and not stock.is_function:
            with suppress(NoMatch):
                yield _spec(recipe, request, layer, _unrolled(stock, op))
        start = derive_layer if derives else scaffolds
        for found in start(stock, op, not stock.is_function):
            yield _spec(recipe, request, layer, found)
    except NoMatch as reason:
        raise Refused(
            f"Can't {'derive' if derives else 'write'} a kernel for {original.name}: "
            f"{reason.args[0]}.",
            "Change that, or name another class or function.",
        ) from None


def _unrolled(stock: Stock, op: str) -> LayerCode:
    """Raises `NoMatch` unless writing out its containers gives a kernel more to do."""
    unrolled = Unrolled(stock.forward, stock.calls[0].module)
    if not unrolled.guards:
        raise NoMatch("it has no container")
    found = next(derive_layer(replace(stock, forward=unrolled.forward), op))
    if not any(re.search(r"\bself[\w.]*\[", ast.unparse(step)) for step in found.traced or ()):
        raise NoMatch("no kernel takes over a part of a container")
    otherwise = f"fall_back('{op} has no kernel for these children or hooks')"
    guard = f"if not ({' and '.join(unrolled.guards)}): {otherwise}; "
    forward = copy.deepcopy(found.forward)
    forward.body.insert(0, code.statement(f"{guard}return {stock_call(forward, stock.name)}"))
    return replace(found, forward=forward)


def _spec(recipe: Recipe, request: Request, layer: str, found: LayerCode) -> KernelSpec:
    original = request.original
    assert original
    target, module, name = original.example.target, original.small.module, original.name
    is_function = original.example.is_function
    if original.shrinker.full.error:  # it reads values, which a compiled graph can't hand to an op
        found = replace(found, can_compile=False)
    if is_function:
        if name in ("kernelize", "layers"):
            raise NoMatch("a package can't export a function of that name")
        moved, description = moved_function(target, found.forward, found.provided), ""
    else:
        forward = _with_children_watched(found.forward, module)
        moved = moved_forward(target, forward, [*found.provided, "Watched"])
        description = f"Stock(code={watched(module, found.traced)})"
    limit = (_COPIED if is_function else _WATCHED).format(layer=layer, stock=name)
    return KernelSpec(
        recipe,
        Use(name, layer),
        name=package_name(str(request.name)),
        summary="is a function." if is_function else f"replaces `{name}`.",
        context={
            "stock": name,
            "code": found,
            "derived": recipe.name == "derived",
            "moved": moved,
            "description": description,
        },
        limits=(limit, *found.limits),
        notes=(*(f"{layer}: {note}" for note in found.stayed), *found.limits),
        own_files=found.files,
        layers_template="function" if is_function else "original",
    )


def _with_children_watched(forward: ast.FunctionDef, module: Any) -> ast.FunctionDef:
    """A guard names a child's class. If that is no library's, it has to give its code too."""
    children = {type(child).__name__: child for child in module.modules()}

    def with_code(node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Call(func=ast.Name(id="Stock"), args=[ast.Constant(value=str(name)), *_]):
                if name in children and code_of(type(children[name]), ("forward",)).replaced:
                    table = code.expression(watched(children[name]))
                    node.keywords.append(ast.keyword("code", table))
        return None

    forward = copy.deepcopy(forward)
    code.rewrite(forward, with_code)
    return forward
