"""Any class of the model: its own forward, carried over, with a starter op wired in."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kernelgen.card import Use
from kernelgen.errors import Refused, UsageError, suggest
from kernelgen.model import Call
from kernelgen.paths import RECIPES
from kernelgen.plan import limits, rules
from kernelgen.plan import stock_code as code
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.conflicts import stateless_use
from kernelgen.plan.facts import Facts, is_torch_class
from kernelgen.plan.names import module_name, package_name
from kernelgen.plan.probing import NoMatch
from kernelgen.plan.spec import KernelSpec, Request, Rule

# Modules that a package has or may gain, which an op of the same name would hide.
_TAKEN = {path.stem for path in RECIPES.iterdir()}
_TAKEN |= {"layers", "kernel", "reference", "opaque", "torch", "nn"}


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    assert request.name and request.replaces
    cls: Any = facts.find_class(request.replaces)
    stock = facts.modules[facts.paths_by_class[cls][0]]
    layer = request.name
    stateless = request.stateless or is_torch_class(cls)
    if stateless and (request.renames or request.merges):
        raise UsageError(
            f"A kernel for {cls.__name__} has no Layout here, so its parameters can't move.",
            "Leave out --rename and --merge, or --stateless.",
        )
    local = _rules(stock, request)
    try:
        forward = code.forward_of(cls)
        op = module_name(layer)
        if op in _TAKEN | code.names_read([forward]) | code.names_written([forward]):
            op += "_op"
        _wire_in(forward, op, facts.calls_of(cls))
        for name, parts in request.merges.items():
            _call_merged(forward, name, parts)
        for node in ast.walk(forward):
            if code.own_attribute(node) in request.renames:
                node.attr = request.renames[node.attr]  # type: ignore[attr-defined]
        init = None if stateless else code.signature_of(cls.__init__)
    except NoMatch as reason:
        raise Refused(
            f"Can't write a kernel for {cls.__name__}: {reason}.", "Replace another class."
        ) from None

    merged = [limits.merged_names(parts, name) for name, parts in request.merges.items()]
    stated = [limits.NOT_IN_TRAINING.format(layer=layer)] if stateless else [limits.PATCHES_STAY]
    yield KernelSpec(
        recipe,
        stateless_use(facts, cls, layer) if stateless else Use(facts.key_for(cls), layer),
        name=package_name(layer),
        summary=f"replaces `{cls.__name__}`.",
        ops={"custom": op},
        context={
            "stock": cls.__name__,
            "op": op,
            "forward": code.carry(cls, forward, provided=[op]),
            "init": init,
            "renames": request.renames,
            "merges": [
                (name, parts, getattr(stock, parts[0]).bias is not None)
                for name, parts in request.merges.items()
            ],
        },
        rules=rules.require_for_class(facts, cls, local),
        limits=(*stated, *[limits.RECORDERS_CHANGE] * (not stateless), *merged),
        notes=(f"`{layer}` is the stock forward and a copy: it is no faster yet.",),
    )
    if not (stateless or local):  # no Layout reaches a class that is looked up in a table
        yield from plan(recipe, facts, replace(request, stateless=True))


def _rules(stock: nn.Module, request: Request) -> list[Rule]:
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


def _wire_in(forward: ast.FunctionDef, op: str, calls: list[Call]) -> None:
    """Pass the result through the op; where that isn't one tensor, pass an input."""
    if not calls:
        raise NoMatch("it doesn't run on the twin's inputs, so nothing could prove a kernel")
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


def _call_merged(forward: ast.FunctionDef, name: str, parts: tuple[str, ...]) -> None:
    """Turn `self.a(x)` and `self.b(x)` into one call of the merged layer, before the first."""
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


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
