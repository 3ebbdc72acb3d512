"""Finding the calls of a rotary function in a forward, and which layout each of them rotates."""

import ast
import copy
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ...model import Call
from ...plan import stock_code as code
from ...plan.launches import in_bfloat16, launches
from ...plan.probing import close, seeded
from ...templates.package.attention import reference

Place = tuple[int, int]  # a call's line and column in the forward, which a copy keeps


@dataclass(frozen=True)
class Style:
    pairs: str = "halves"
    angles: str = "columns"

    @property
    def options(self) -> str:
        """The op's keyword arguments that aren't at their defaults, each after a comma."""
        usual = vars(Style())
        return "".join(f', {k}="{v}"' for k, v in vars(self).items() if v != usual[k])


@dataclass(frozen=True)
class Rotation:
    """How a call of a rotary function reads. The numbers count its arguments, keywords included."""

    style: Style
    head_dim: int
    rotated: tuple[int, ...]  # q and k, or one of them
    angles: tuple[int, ...]  # cos and sin, or one complex tensor
    launches: int = field(compare=False)

    def replacing(self, call: ast.Call) -> ast.expr:
        given = [ast.unparse(argument) for argument in _arguments(call)]
        q, k = [*(given[index] for index in self.rotated), "None"][:2]
        angles = ", ".join(given[index] for index in self.angles)
        if len(self.angles) == 1:
            angles = f"*torch.view_as_real({angles}).unbind(-1)"
        fused = f"rope({q}, {k}, {angles}, {self.head_dim}{self.style.options})"
        return code.expression(fused if len(self.rotated) == 2 else f"{fused}[0]")


def place_of(node: ast.AST) -> Place | None:
    """None for anything but the call of a global function that is named like a rotary one."""
    match node:
        case ast.Call(func=ast.Name(id=name)) if re.search("rotary|rope_|_rope", name):
            return node.lineno, node.col_offset
    return None


def match_rotations(forward: ast.FunctionDef, calls: Sequence[Call]) -> dict[Place, Rotation]:
    """A call that the twin never reaches, or that no layout reproduces, is left out."""
    nodes: dict[Any, Any] = {place_of(node): node for node in ast.walk(forward)}
    found: dict[Place, set[Rotation | None]] = {}

    def spy(place: Place, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given, written = [*args, *kwargs.values()], _arguments(nodes[place])
        is_plain = len(given) == len(written) and all(
            isinstance(value, Tensor) or isinstance(node, ast.Constant)
            for value, node in zip(given, written, strict=True)
        )
        called = partial(_call, function, list(kwargs))
        found.setdefault(place, set()).add(match_rotation(called, given) if is_plain else None)
        return function(*args, **kwargs)

    def spied(node: Any) -> ast.AST | None:
        if not (place := place_of(node)):
            return None
        arguments = [code.expression(repr(place)), node.func, *node.args]
        return ast.Call(code.expression("_spy"), arguments, node.keywords)

    if nodes.keys() - {None}:
        watched = copy.deepcopy(forward)
        code.rewrite(watched, spied)
        run = code.runnable(type(calls[0].module), watched, _spy=spy)
        for call in calls:
            kwargs = {name: _unless_cache(value) for name, value in call.kwargs.items()}
            with seeded(), suppress(Exception):  # the model's code may insist on its cache
                run(call.module, *map(_unless_cache, call.args), **kwargs)
    return {place: one for place, (one, *others) in found.items() if one and not others}


def match_rotation(function: Callable[..., Any], given: Sequence[Any]) -> Rotation | None:
    """Runs `function` on random tensors in the shapes of those `given`.

    Real angles repeat, so several layouts would match them.
    """
    places = tuple(index for index, value in enumerate(given) if isinstance(value, Tensor))
    if not all(given[i].is_floating_point() or given[i].is_complex() for i in places):
        return None
    with seeded():
        values = [torch.randn_like(v) if isinstance(v, Tensor) else v for v in given]
        try:
            result = function(*copy.deepcopy(values))
        except RuntimeError:  # it wants tensors of other shapes
            return None
    wanted = result if isinstance(result, tuple) else (result,)
    rotated, rest = places[: len(wanted)], places[len(wanted) :]
    if len(wanted) > 2 or [values[i].is_complex() for i in rest] not in ([True], [False, False]):
        return None
    styles = product(reference.PAIRS, reference.ANGLES)
    for (pairs, angles), head_dim, order in product(styles, (1, 2), (rest, rest[::-1])):
        cos, sin = [values[i] for i in order] if rest[1:] else _parts(values[rest[0]])
        with suppress(RuntimeError):  # the shapes don't fit this layout
            if all(
                close(_rotated(values[index], cos, sin, head_dim, pairs, angles), y)
                for index, y in zip(rotated, wanted, strict=True)
            ):
                count = launches(function, *in_bfloat16(tuple(values)))
                return Rotation(Style(pairs, angles), head_dim, rotated, order, count)
    return None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, *style: str) -> Tensor | None:
    if x.ndim not in (3, 4) or head_dim > x.ndim - 2 or cos.ndim not in (2, x.ndim - 1):
        return None
    y = reference.rotate(x.movedim(head_dim, -2), cos, sin, *style)
    return y.movedim(-2, head_dim)


def _unless_cache(argument: Any) -> Any:
    """The twin's cache holds these tokens already."""
    return None if isinstance(argument, Cache) else argument


def _parts(angles: Tensor) -> list[Tensor]:
    return [angles.real, angles.imag]


def _arguments(call: ast.Call) -> list[ast.expr]:
    """Empty if it unpacks any, since they then can't be counted."""
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        return []
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _call(function: Callable[..., Any], keywords: list[str], *values: Any) -> Any:
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
