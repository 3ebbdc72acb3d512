"""Splitting an attention's forward after the rotary embedding, and matching the first part.

Where that part is projections, norms and a rotation and nothing else, `split_heads` does it all.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import torch
from torch import nn

from ...model import Call
from ...plan import stock_code as code
from ...plan.probing import NoMatch, close, seeded
from ...templates.package.attention import reference
from ..norm.match import Norm, match_norms
from .rotation import Style


@dataclass(frozen=True)
class Cut:
    """A forward, split after the rotary embedding. The kernel replaces `head`, except `kept`."""

    forward: ast.FunctionDef
    head: list[ast.stmt]
    kept: list[ast.stmt]  # the head's statements that need no child's output
    tail: list[ast.stmt]
    results: tuple[str, ...]  # the variables for q and k, and then for v and any gate in any order
    angles: tuple[str, str]


@dataclass(frozen=True)
class Head:
    projections: tuple[str, ...]  # for q, k and v, or one for all three
    size_attribute: str
    norms: tuple[str, ...]  # for q and k, or none
    norm: Norm | None
    whole: bool  # the norms span all heads
    style: Style
    results: tuple[str, ...]  # the variables for q, k, v and any gate

    @property
    def gated(self) -> bool:
        return len(self.results) == 4

    @property
    def options(self) -> str:
        """The keyword arguments of `split_heads` that aren't at their defaults."""
        offset = f", offset={self.norm.offset}" if self.norm and self.norm.offset else ""
        return offset + self.style.options + ", gated=True" * self.gated


def cut(forward: ast.FunctionDef, children: Collection[str]) -> Cut:
    found = [(i, names) for i, s in enumerate(forward.body) if (names := _rotation(s))]
    if len(found) != 1:
        raise NoMatch("it doesn't always rotate q and k in one step")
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
    if len(others) not in (1, 2) or {cos, sin} & derived:
        raise NoMatch("it computes more than q, k and v before the attention itself")
    needed = code.names_read(tail) | {cos, sin}
    for line in kept[::-1]:
        if isinstance(line, ast.Assign) and not code.names_written([line]) & needed:
            kept.remove(line)
        else:
            needed |= code.names_read([line])
    return Cut(forward, head, kept, tail, (q, k, *sorted(others)), (cos, sin))


def match_head(parts: Cut, call: Call, style: Style) -> Head:
    module = call.module
    used = {code.own_attribute(node) for line in parts.head for node in ast.walk(line)}
    children = {name: child for name, child in module.named_children() if name in used}
    linear = [name for name, child in children.items() if type(child) is nn.Linear]
    norms = [name for name in children if name not in linear]
    if len(linear) not in (1, 3) or len(norms) not in (0, 2):
        raise NoMatch("its q, k and v don't come from plain linear layers")
    biases = {children[name].bias is not None for name in linear}
    norm = _norm([children[name] for name in norms])
    if len(biases) > 1:
        raise NoMatch("only some of its projections have a bias")

    given = inspect.signature(module.forward).bind(*call.args, **call.kwargs)
    name, x = next(iter(given.arguments.items()))
    given.arguments[name] = x = torch.cat([x[:1], 100 * x[1:]])  # large values reveal any clamp
    with seeded():
        *values, cos, sin = head_function(parts, module)(module, *given.args, **given.kwargs)
        results = dict(zip(parts.results, values, strict=True))
        wanted = {name: t for name, t in results.items() if getattr(t, "ndim", 0) == 4}
        gates = {name: t for name, t in results.items() if getattr(t, "ndim", 0) == 3}
        if (
            len(wanted) != 3
            or len(gates) != len(results) - 3
            or (gates and len(linear) == 1)
            or cos.ndim != 3
            or len({t.shape[3] for t in wanted.values()}) > 1
        ):
            raise NoMatch("its heads or its angles have an unusual shape")
        heads, size = [t.shape[1] for t in wanted.values()], values[0].shape[-1]
        heads[0] *= 1 + len(gates)
        by_token = [t.transpose(1, 2).flatten(2) for t in wanted.values()] + [*gates.values()]
        variant = (norm.eps, norm.offset) if norm else (0.0, 0.0)
        settings = (heads, *variant, style.pairs, style.angles, bool(gates))
        for order, pair in product(permutations(linear), permutations(norms)):
            qkv = torch.cat([children[name](x) for name in order], dim=-1)
            q_weight, k_weight = [children[name].weight for name in pair] or [None, None]
            try:
                found = reference.split_heads(qkv, cos, sin, q_weight, k_weight, *settings)
            except RuntimeError:  # the widths don't fit in this order
                continue
            if all(
                close(ours.flatten(2), theirs)
                for both in zip(found, by_token, strict=True)
                for ours, theirs in zip(*(t.split(1) for t in both), strict=True)
            ):
                whole = q_weight is not None and q_weight.numel() != size
                attribute, names = _size_attribute(module, size), (*wanted, *gates)
                return Head(order, attribute, pair, norm, whole, style, names)
    raise NoMatch("no variant of the reference gives its q, k and v")


def _rotation(line: ast.stmt) -> list[str] | None:
    """The four names in `q, k = function(q, k, cos, sin)`."""
    if isinstance(line, ast.Assign) and isinstance(line.value, ast.Call):
        names = [ast.unparse(argument) for argument in line.value.args]
        targets = [ast.unparse(target) for target in getattr(line.targets[0], "elts", [])]
        if len(names) == 4 and targets == names[:2] and all(map(str.isidentifier, names)):
            return names
    return None


def _norm(modules: list[nn.Module]) -> Norm | None:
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
        raise NoMatch("its q and k norms aren't two weighted RMSNorms of the same kind")
    return first


def head_function(parts: Cut, module: nn.Module) -> Callable[..., Any]:
    """The stock forward as far as the cut, returning q, k, v and the angles."""
    function = copy.copy(parts.forward)
    returned = code.statement(f"return {', '.join(parts.results + parts.angles)}")
    function.body = [*parts.head, returned]
    return code.runnable(type(module), function)


def _size_attribute(module: nn.Module, size: int) -> str:
    for name in ("head_dim", "head_size"):
        if getattr(module, name, None) == size:
            return name
    raise NoMatch("it has no `head_dim` or `head_size` attribute")
