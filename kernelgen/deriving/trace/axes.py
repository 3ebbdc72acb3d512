"""Tensor dimensions as products of symbolic axes, so that no size of the example is kept.

Broadcasting joins two axes into one, and a reshape splits an axis or puts several in one dimension.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod

from ...plan.probing import NoMatch
from ..code import Expr


@dataclass(eq=False)
class Axis:
    size: int  # in the example
    # What a reshape said that the size is, such as `group_size`.
    stated: list[Expr] = field(default_factory=list)
    # Set when this axis turns out to be another, or a product of others.
    parts: tuple["Axis", ...] = ()
    # A pooling splits an axis into whole windows and the taps of each, and drops any rest.
    taps: "Axis | None" = None  # of an axis that counts windows


Dim = tuple[Axis, ...]  # empty for a dimension of size one, which broadcasts


def new_dims(shape: Iterable[int]) -> tuple[Dim, ...]:
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def leaves(*dims: Dim) -> Dim:
    """The undivided axes of these dimensions, outermost first."""
    return tuple(leaf for dim in dims for axis in dim for leaf in (leaves(axis.parts) or (axis,)))


def size_of(dim: Dim) -> int:
    return prod(axis.size for axis in dim)


def same(a: tuple[Dim, ...], b: tuple[Dim, ...]) -> bool:
    return list(map(leaves, a)) == list(map(leaves, b))


def broadcast(*shapes: tuple[Dim, ...]) -> tuple[Dim, ...]:
    result: list[Dim] = [()] * max(map(len, shapes))
    for shape in shapes:
        for index in range(-len(shape), 0):
            if result[index] and shape[index]:
                _join(leaves(result[index]), leaves(shape[index]))
            result[index] = result[index] or shape[index]
    return tuple(result)


def _join(a: Dim, b: Dim) -> None:
    if a == b:
        return
    if size_of(a) != size_of(b):
        raise NoMatch(f"sizes {size_of(a)} and {size_of(b)} don't broadcast")
    if [axis.size for axis in a] == [axis.size for axis in b]:
        for ours, theirs in zip(a, b, strict=True):
            if ours is not theirs and not (ours.parts or theirs.parts):
                ours.stated += theirs.stated
                theirs.parts = (ours,)
        if leaves(a) == leaves(b):
            return
    else:
        whole, parts = sorted((a, b), key=len)
        if len(whole) == 1 and not whole[0].stated and whole[0] not in parts:
            whole[0].parts = parts
            return
    raise NoMatch("it divides one dimension in two different ways")
