"""Cutting an attention's forward after its rotary embedding, and learning what the head does."""

import ast
import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any, Callable, Optional

import torch
from torch import nn

from kernelgen.model import Call
from kernelgen.plan import stock_code as code
from kernelgen.plan.probing import NoMatch, close, seeded

from ..norm.match import Norm, match_norms
from . import reference


@dataclass(frozen=True)
class Cut:
    """A forward in three parts. Only `head`, less what is `kept` of it, is replaced."""

    forward: ast.FunctionDef
    head: list[ast.stmt]
    kept: list[ast.stmt]  # the head's statements that need no child's output
    tail: list[ast.stmt]
    results: tuple[str, str, str]  # the variables for q, k and v
    angles: tuple[str, str]


@dataclass(frozen=True)
class Head:
    projections: tuple[str, ...]  # for q, k and v, or one for all three
    bias: bool
    size_attribute: str
    norms: tuple[str, ...]  # for q and k, or none
    norm: Optional[Norm]
    whole: bool  # the norms span all heads


def cut(cls: type, children: Collection[str]) -> Cut:
    forward = code.forward_of(cls)
    found = [(i, names) for i, s in enumerate(forward.body) if (names := _rotation(s))]
    if len(found) != 1:
        raise NoMatch("it doesn't always rotate q and k in one step", "new", "rope")
    index, (q, k, cos, sin) = found[0]
    head, tail = forward.body[: index + 1], forward.body[index + 1 :]
    derived: set[str] = set()
    kept = []
    for line in head:
        calls_child = any(code.own_attribute(node) in children for node in ast.walk(line))
        if calls_child or code.names_read([line]) & derived:
            derived |= code.names_written([line])
        else:
            kept.append(line)
    others = (derived & code.names_read(tail)) - {q, k}
    if len(others) != 1 or {cos, sin} & derived:
        raise NoMatch("it works out more than q, k and v before attending", "new", "rope")
    needed = code.names_read(tail) | {cos, sin}
    for line in kept[::-1]:
        if isinstance(line, ast.Assign) and not code.names_written([line]) & needed:
            kept.remove(line)
        else:
            needed |= code.names_read([line])
    return Cut(forward, head, kept, tail, (q, k, others.pop()), (cos, sin))


def match_head(parts: Cut, call: Call) -> Head:
    module = call.module
    used = {code.own_attribute(node) for line in parts.head for node in ast.walk(line)}
    children = {name: child for name, child in module.named_children() if name in used}
    linear = [name for name, child in children.items() if type(child) is nn.Linear]
    norms = [name for name in children if name not in linear]
    if len(linear) not in (1, 3) or len(norms) not in (0, 2):
        raise NoMatch("it doesn't project q, k and v plainly", "new", "rope")
    biases = {children[name].bias is not None for name in linear}
    norm = _norm([children[name] for name in norms])
    if len(biases) > 1:
        raise NoMatch("only some of its projections have a bias", "new", "rope")

    given = inspect.signature(module.forward).bind(*call.args, **call.kwargs)
    name, x = next(iter(given.arguments.items()))
    given.arguments[name] = x = torch.cat([x[:1], 100 * x[1:]])  # large rows show a clamp
    with seeded():
        *wanted, cos, sin = head_function(parts, module)(module, *given.args, **given.kwargs)
        if (
            any(t.ndim != 4 for t in wanted)
            or cos.ndim != 3
            or len({t.shape[3] for t in wanted}) > 1
        ):
            raise NoMatch("its heads or its angles have an unusual shape", "new", "rope")
        heads, size = [t.shape[1] for t in wanted], wanted[0].shape[3]
        for order, pair in product(permutations(linear), permutations(norms)):
            qkv = torch.cat([children[name](x) for name in order], dim=-1)
            q_weight, k_weight = [children[name].weight for name in pair] or [None, None]
            variant = (norm.eps, norm.offset) if norm else ()
            try:
                found = reference.split_heads(qkv, cos, sin, q_weight, k_weight, heads, *variant)
            except RuntimeError:  # the widths don't fit in this order
                continue
            if all(
                close(f[i].transpose(0, 1), w[i]) for f, w in zip(found, wanted) for i in (0, 1)
            ):
                whole = q_weight is not None and q_weight.numel() != size
                return Head(order, any(biases), _size_attribute(module, size), pair, norm, whole)
    raise NoMatch("no variant of the reference gives its q, k and v", "new", "rope")


def _rotation(line: ast.stmt) -> Optional[list[str]]:
    """The four names in `q, k = function(q, k, cos, sin)`."""
    if isinstance(line, ast.Assign) and isinstance(line.value, ast.Call):
        names = [ast.unparse(argument) for argument in line.value.args]
        targets = [ast.unparse(target) for target in getattr(line.targets[0], "elts", [])]
        if len(names) == 4 and targets == names[:2] and all(map(str.isidentifier, names)):
            return names
    return None


def _norm(modules: list[nn.Module]) -> Optional[Norm]:
    if not modules:
        return None
    first, second = match_norms(modules)
    if (
        first != second
        or first.centered
        or first.bias
        or first.weight != "weight"
        or modules[0].weight.ndim > 1
    ):
        raise NoMatch("its q and k norms aren't two alike RMSNorms with weights", "new", "rope")
    return first


def head_function(parts: Cut, module: nn.Module) -> Callable[..., Any]:
    """The stock forward as far as the cut, returning q, k, v and the angles."""
    function = copy.copy(parts.forward)
    returned = code.statement(f"return {', '.join(parts.results + parts.angles)}")
    function.body = [*parts.head, returned]
    scope = dict(inspect.unwrap(type(module).forward).__globals__)
    exec(ast.unparse(function), scope)
    return scope["forward"]


def _size_attribute(module: nn.Module, size: int) -> str:
    for name in ("head_dim", "head_size"):
        if getattr(module, name, None) == size:
            return name
    raise NoMatch("it doesn't say how wide its heads are", "new", "rope")
