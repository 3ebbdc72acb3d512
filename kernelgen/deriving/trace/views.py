"""The table's views. They rearrange a tensor's axes, and a kernel computes nothing for them."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

from ...plan.probing import NoMatch
from ..code import Expr, in_order
from .axes import Axis, Dim, broadcast, leaves, same, size_of
from .operations import operation
from .values import Host, Shape, Size, Traced, code_of

_PERMUTES = re.compile(r"\.(permute|transpose|swapaxes|movedim)\(")


def _view(x: Traced, dims: Sequence[Dim], template: str = "", *sizes: Any) -> Traced:
    """`template` spells the view, if the source's own spelling wouldn't hold at other ranks."""
    code = Expr(template, tuple(map(code_of, (x, *sizes))), hint="reshaped", maths="{0}")
    return x.but(dims=tuple(dims), code=code if template else None)


def _index(x: Traced, dim: int, extra: int = 0) -> int:
    rank = len(x.dims) + extra
    if not -rank <= dim < rank:
        raise NoMatch(f"it uses dimension {dim} of a tensor that has {len(x.dims)}")
    return dim % rank


def _spread(arguments: Sequence[Any]) -> list[Any]:
    """`f((a, b))` means `f(a, b)`."""
    single = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return list(arguments[0] if single else arguments)


@operation("contiguous")
def contiguous(x: Traced) -> Traced:
    """A kernel's results always are. The reference needs the call only after a permutation."""
    steps = in_order([code_of(x)], Expr.used)
    return x.but() if any(_PERMUTES.search(step.template) for step in steps) else x


@operation("clone")
def clone(x: Traced) -> Traced:
    return x.but()


@operation("unsqueeze")
def unsqueeze(x: Traced, dim: int) -> Traced:
    at = _index(x, dim, extra=1)
    return _view(x, (*x.dims[:at], (), *x.dims[at:]))


@operation("squeeze")
def squeeze(x: Traced, dim: int | None = None) -> Traced:
    if dim is None:
        if sum(map(bool, x.dims)) > 1:
            raise NoMatch("it squeezes whichever dimensions have size one")
        return _view(x, [kept for kept in x.dims if kept])
    at = _index(x, dim)
    if x.dims[at]:
        raise NoMatch("it squeezes a dimension that has size one only for some inputs")
    return _view(x, x.dims[:at] + x.dims[at + 1 :])


@operation("permute")
def permute(x: Traced, *order: int) -> Traced:
    indices = [_index(x, dim) for dim in _spread(order)]
    if sorted(indices) != list(range(len(x.dims))):
        raise NoMatch("it permutes a tensor of another rank")
    return _view(x, [x.dims[index] for index in indices])


@operation("transpose", "swapaxes")
def transpose(x: Traced, dim0: int, dim1: int) -> Traced:
    dims, a, b = list(x.dims), _index(x, dim0), _index(x, dim1)
    dims[a], dims[b] = dims[b], dims[a]
    return _view(x, dims)


@operation("movedim")
def movedim(x: Traced, source: int, destination: int) -> Traced:
    if not isinstance(source, int):
        raise NoMatch("it moves several dimensions at once")
    dims = list(x.dims)
    dims.insert(_index(x, destination), dims.pop(_index(x, source)))
    return _view(x, dims)


@operation("expand_as")
def expand_as(x: Traced, other: Traced) -> Traced:
    return _view(x, broadcast(x.dims, other.dims))


@operation("flatten")
def flatten(x: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    start, end = _index(x, start_dim), _index(x, end_dim) + 1
    return _view(x, (*x.dims[:start], leaves(*x.dims[start:end]), *x.dims[end:]))


@operation("unflatten")
def unflatten(x: Traced, dim: int, sizes: Host | Sequence[int]) -> Traced:
    if isinstance(sizes, Host):
        raise NoMatch("it takes a shape from outside")
    at = _index(x, dim)
    return _view(x, (*x.dims[:at], *_divided(leaves(x.dims[at]), list(sizes)), *x.dims[at + 1 :]))


@operation("reshape_as", "view_as")
def reshape_as(x: Traced, other: Traced) -> Traced:
    if leaves(*x.dims) != leaves(*other.dims):
        raise NoMatch("it reshapes a tensor like an unrelated one")
    return _reshaped(x, other.dims, "{0}.reshape_as({1})", other)


@operation("reshape", "view")
def reshape(x: Traced, *shape: Size) -> Traced:
    if len(shape) == 1 and isinstance(shape[0], Shape):
        return reshape_as(x, shape[0].tensor)
    sizes = _spread(shape)
    places = ", ".join(f"{{{index + 1}}}" for index in range(len(sizes)))
    dims, spelling = _divided(leaves(*x.dims), sizes), (f"{{0}}.reshape({places})", *sizes)
    loose = [s for s in sizes if (s.dim is None if isinstance(s, Host) else s != 1)]
    if len(loose) > 1 + (len(dims) > len(x.dims)):  # other sizes could divide it differently
        return _view(x, dims, *spelling)
    return _reshaped(x, dims, *spelling)


def _reshaped(x: Traced, dims: Sequence[Dim], *spelling: Any) -> Traced:
    """Spelt as a `flatten` or an `unflatten` of the last dimensions if it is one, for any rank."""
    old, new = x.dims, tuple(dims)
    if same(old, new) and all(old):  # a size of one may be more in another call
        return x
    if len(old) > len(new) > 0 and same(old[: len(new) - 1], new[:-1]) and all(old):
        return _view(x, new, f"{{0}}.flatten({len(new) - len(old) - 1})")
    if len(new) == len(old) + 1 > 1 and same(old[:-1], new[:-2]):
        for template, dim in (("(-1, {1})", new[-1]), ("({1}, -1)", new[-2])):
            if len(dim) == 1 and dim[0].stated:
                size = Host(dim[0].size, dim[0].stated[-1])
                return _view(x, new, f"{{0}}.unflatten(-1, {template})", size)
    return _view(x, new, *spelling)


def _divided(axes: Dim, sizes: list[Any]) -> list[Dim]:
    """Deals `axes` out to dimensions of these sizes, from both ends, and splits one if need be.

    A size that comes from a shape is matched by its axes. One size may go unmatched, as the number
    of elements then decides it. Any other becomes a stated size, which the op checks when it runs.
    """
    values = [size.value if isinstance(size, Host) else size for size in sizes]
    if not all(type(value) is int for value in values):
        raise NoMatch("it takes a shape from outside")
    known = prod(value for value in values if value != -1)
    if not known or size_of(axes) % known or (-1 not in values and known != size_of(axes)):
        raise NoMatch(f"it reshapes {size_of(axes)} elements to {values}")
    wanted = [size_of(axes) // known if value == -1 else value for value in values]
    dims: dict[int, Dim] = {}
    waiting = list(range(len(sizes)))

    def is_stated(index: int) -> bool:
        size = sizes[index]
        return not size.from_shape if isinstance(size, Host) else size != -1

    def take(end: int, dim: Dim) -> None:
        nonlocal axes
        dims[waiting.pop(end)] = dim
        axes = axes[: len(axes) - len(dim)] if end else axes[len(dim) :]

    def take_matching(end: int) -> bool:
        size = sizes[waiting[end]]
        dim = size.dim if isinstance(size, Host) else () if size == 1 else None
        if dim is None:
            return False
        dim = leaves(dim)
        if dim != (axes[len(axes) - len(dim) :] if end else axes[: len(dim)]):
            return False
        take(end, dim)
        return True

    def take_stated(end: int) -> bool:
        index = waiting[end]
        if not (axes and is_stated(index)) or axes[end].size % wanted[index]:
            return False
        axis, code = axes[end], code_of(sizes[index])
        # An axis is split even into one group, which may be several at another size.
        if axis.size == wanted[index] and len(axes) >= len(waiting):
            axis.stated.append(code)
            take(end, (axis,))
            return True
        if axis.stated:
            return False
        part, rest = Axis(wanted[index], [code]), Axis(axis.size // wanted[index])
        axis.parts = (rest, part) if end else (part, rest)
        regroup()
        take(end, (part,))
        return True

    def regroup() -> None:
        nonlocal axes
        axes = leaves(axes)

    while waiting:
        if take_matching(0) or take_matching(-1):
            continue
        if len(waiting) == 1:
            take(0, axes)
        elif not (take_stated(-1) or take_stated(0)):
            raise NoMatch("it reshapes in a way that mixes dimensions")
    if axes:
        raise NoMatch("it reshapes in a way that mixes dimensions")
    return [dims[index] for index in range(len(sizes))]


def indexed(x: Traced, index: Any) -> Traced:
    """`x[:, None]` and the like, which add dimensions and drop no element."""
    items = list(index) if isinstance(index, tuple) else [index]
    spelling = {type(None): "None", type(...): "...", slice: ":"}
    if not all(type(i) in spelling and (type(i) is not slice or i == slice(None)) for i in items):
        raise NoMatch("it takes a part of a tensor")
    template = f"{{0}}[{', '.join(spelling[type(item)] for item in items)}]"
    skipped = len(x.dims) - items.count(slice(None))
    if skipped < 0:
        raise NoMatch("it indexes more dimensions than the tensor has")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * skipped
    old = iter(x.dims)
    return _view(x, [() if item is None else next(old) for item in items], template)
