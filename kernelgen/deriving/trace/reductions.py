"""The table's reductions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...plan.probing import NoMatch
from .axes import broadcast, leaves
from .operations import (
    Operand,
    absolute,
    cast,
    clamp,
    detach,
    equal,
    exp,
    isfinite,
    log,
    maximum,
    minimum,
    operation,
    primitive,
    square,
    where,
)
from .values import SUM, WIDTH, Host, Node, Primitive, Traced, lifted, node

Dims = int | Sequence[int] | None


def _max_gradient(g: Traced, y: Traced, x: Traced) -> list[Traced]:
    """As in PyTorch, equal maxima share the gradient."""
    is_largest = equal(x, y)
    return [where(is_largest, g / Traced(node(SUM, (is_largest * 1).node)), 0)]


MAX = Primitive("max", "maths.row_max({0}, in_row)", _max_gradient, hint="largest")
# `max`, unlike `amax`, gives the whole gradient to the first of them.
FIRST = Primitive("first", "maths.first_in_row({0})", boolean=True, hint="is_first")
FIRST_MAX = replace(
    MAX, gradients=lambda g, y, x: [where(Traced(node(FIRST, equal(x, y).node)), g, 0)]
)
REDUCTIONS = (SUM, MAX, FIRST_MAX)

# PyTorch gives a vector of zeros a gradient of zero, where `sqrt` alone would give NaN.
_length = primitive(
    "_length", "tl.sqrt({0})", lambda g, y, x: [where(equal(y, 0), 0, 0.5 * g / y)], hint="length"
)


def _chosen(x: Traced, dim: Dims) -> list[int]:
    wanted = [dim] if isinstance(dim, int) else dim or range(len(x.dims))
    if not all(-len(x.dims) <= index < len(x.dims) for index in wanted):
        raise NoMatch(f"it reduces dimension {dim} of a tensor that has {len(x.dims)}")
    return sorted(index % len(x.dims) for index in wanted)


def _reduce(op: Primitive, x: Traced, dim: Dims, keepdim: bool) -> Traced:
    chosen = _chosen(x, dim)
    along = leaves(*(x.dims[index] for index in chosen))
    dims = [() if i in chosen else d for i, d in enumerate(x.dims) if keepdim or i not in chosen]
    if not along:
        if not x.reduced:  # an input's size of one is likely to be more in another call
            raise NoMatch("it reduces a dimension of size one")
        return x.but(node=(x * 1).node, dims=tuple(dims))
    return x.but(node=node(op, (x * 1).node), dims=tuple(dims), reduced=x.reduced | {along})


def _as(x: Traced, dtype: Any) -> Traced:
    return x if dtype is None else cast(x, dtype)


_COUNT = Traced(node(WIDTH))


def _count(x: Traced, dim: Dims) -> Traced:
    return _COUNT if any(x.dims[index] for index in _chosen(x, dim)) else lifted(1)


@operation("sum")
def total(x: Traced, dim: Dims = None, keepdim: bool = False, dtype: Host | None = None) -> Traced:
    return _reduce(SUM, _as(x, dtype), dim, keepdim)


@operation("mean")
def mean(x: Traced, dim: Dims = None, keepdim: bool = False, dtype: Host | None = None) -> Traced:
    return total(x, dim, keepdim, dtype) / _count(x, dim)


def row_mean(value: Node) -> Traced:
    """The very node that `mean` traces, so that a mean can be told by identity."""
    return Traced(node(SUM, value)) / _COUNT


@operation("amax")
def amax(x: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return _reduce(MAX, x, dim, keepdim)


@operation("amin")
def amin(x: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return -amax(-x, dim, keepdim)


@operation("_max")
def first_max(x: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return _reduce(FIRST_MAX, x, dim, keepdim)


@operation("_min")
def first_min(x: Traced, dim: Dims = None, keepdim: bool = False) -> Traced:
    return -first_max(-x, dim, keepdim)


operation("min")(minimum)
operation("max")(maximum)


@operation("logsumexp")
def logsumexp(x: Traced, dim: Dims, keepdim: bool = False) -> Traced:
    def shift(keepdim: bool) -> Traced:
        largest = detach(amax(x, dim, keepdim))
        return where(isfinite(largest), largest, 0)

    return log(total(exp(x - shift(True)), dim, keepdim)) + shift(keepdim)


@operation("var")
def var(
    x: Traced,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Traced:
    if isinstance(dim, bool):
        return var(x, None, dim)
    squares = total(square(x - mean(x, dim, True)), dim, keepdim)
    return squares / (_count(x, dim) - (int(unbiased) if correction is None else correction))


@operation("std")
def std(
    x: Traced,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Traced:
    return _length(var(x, dim, unbiased, keepdim, correction=correction))


@operation("vector_norm")
def vector_norm(
    x: Traced, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Host | None = None
) -> Traced:
    x = _as(x, dtype)
    if ord == 1:
        return total(absolute(x), dim, keepdim)
    if ord == 2:
        return _length(total(square(x), dim, keepdim))
    if ord == torch.inf:
        return amax(absolute(x), dim, keepdim)
    raise NoMatch(f"it takes a norm of order {ord}")


@operation("norm")
def norm(
    x: Traced, p: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Host | None = None
) -> Traced:
    return vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


@operation("_linalg_norm")
def linalg_norm(x: Traced, ord: Any = None, dim: Dims = None, keepdim: bool = False) -> Traced:
    if len(_chosen(x, dim)) == 2 and ord not in ("fro", None):
        raise NoMatch("it takes the norm of a matrix")
    return norm(x, ord, dim, keepdim)


@operation("normalize")
def normalize(x: Traced, p: float = 2, dim: Dims = 1, eps: Operand = 1e-12) -> Traced:
    return x / clamp(vector_norm(x, p, dim, True), eps)


@operation("cosine_similarity")
def cosine_similarity(x1: Traced, x2: Traced, dim: int = 1, eps: Operand = 1e-8) -> Traced:
    dims = broadcast(x1.dims, x2.dims)
    a, b = (normalize(x.but(dims=dims), 2, dim, eps) for x in (x1, x2))
    return total(a * b, dim)


@operation("pairwise_distance")
def pairwise_distance(
    x1: Traced, x2: Traced, p: float = 2, eps: Operand = 1e-6, keepdim: bool = False
) -> Traced:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@operation("softmax")
def softmax(x: Traced, dim: Dims = None, *, dtype: Host | None = None) -> Traced:
    powers = exp(_shifted(_as(x, dtype), dim))
    return powers / total(powers, dim, True)


@operation("softmin")
def softmin(x: Traced, dim: Dims = None, *, dtype: Host | None = None) -> Traced:
    return softmax(-x, dim, dtype=dtype)


@operation("log_softmax")
def log_softmax(x: Traced, dim: Dims = None, *, dtype: Host | None = None) -> Traced:
    shifted = _shifted(_as(x, dtype), dim)
    return shifted - log(total(exp(shifted), dim, True))


def _shifted(x: Traced, dim: Dims) -> Traced:
    if dim is None:
        raise NoMatch("it leaves `softmax` to choose a dimension")
    return x - detach(amax(x, dim, True))
