"""What the tracer computes with: symbolic tensors, and Python values known only at run time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch

from ...plan.probing import NoMatch
from ..code import Expr
from .axes import Dim, broadcast

# A symbolic dtype is a set, which stands for the promotion of its members. They are the names of
# inputs, torch dtypes, and these markers.
DType = frozenset[object]
INTEGER = torch.int64  # any integer or boolean tensor
PYTHON_FLOAT = float
AUTOCAST = torch.autocast  # float32 while CUDA autocast is on


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation that a kernel does in one Triton expression, on float32 tiles."""

    name: str
    triton: str = ""
    # (the result's gradient, the result, *arguments) -> each argument's gradient, or None
    gradients: Callable[..., Sequence[Any]] | None = None
    boolean: bool = False
    hint: str = ""  # a name for its result
    roles: tuple[str, ...] = ()  # and for its arguments, where they have no better one


INPUT = Primitive("input")  # the node's detail is the name of a tensor
FLAG = Primitive("flag", boolean=True)  # the same, for a boolean tensor
SCALAR = Primitive("scalar")  # a Python number that the launcher computes; the detail is its Expr
CONSTANT = Primitive("constant")
WIDTH = Primitive("width")  # the number of elements that a reduction covers
ROUND = Primitive("round", gradients=lambda g, y, x: [g], hint="rounded")  # the detail is a DType
# A variable after `if optional is None`, which gives the code that follows one form for both ways.
JOIN = Primitive("join", "{0}", lambda g, y, x: [g], hint="value")
SUM = Primitive("sum", "maths.row_sum({0}, in_row)", lambda g, y, x: [g], hint="total")
WINDOW_SUM = Primitive(
    "window_sum", "pool_windows.total({0}, in_window)", lambda g, y, x: [g], hint="window_total"
)


@dataclass(frozen=True, eq=False)
class Node:
    op: Primitive
    args: tuple["Node", ...]
    detail: Any


_NODES: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def node(op: Primitive, *args: Node, detail: Any = None) -> Node:
    """Equal computations are one object, so that a kernel does each once."""
    return _NODES.setdefault((op, args, detail), Node(op, args, detail))


@dataclass(frozen=True, eq=False)
class Host:
    """A Python value that depends on the module or its arguments, such as `self.eps`."""

    value: Any  # in the example
    code: Expr
    from_shape: bool = False
    dim: Dim | None = None  # if it is exactly the size of these axes
    dtype: DType | None = None  # if it is a tensor's dtype


Size = Host | int

# The table of operations, by the name of the torch function or method. `operations.py` fills it.
OPERATIONS: dict[str, Callable[..., Any]] = {}


def _operator(name: str, swapped: bool = False) -> Any:
    return lambda a, b: OPERATIONS[name](*map(lifted, (b, a) if swapped else (a, b)))


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor, or a number that takes part in tensor arithmetic."""

    node: Node
    dims: tuple[Dim, ...] = ()
    dtype: DType = frozenset()
    reduced: frozenset[Dim] = frozenset()  # what the reductions behind it ran along
    code: Expr | None = None  # how the reference computes it
    stepwise: Node | None = None  # its value if each step rounds, as in PyTorch. See `dtypes.py`

    def but(self, **changes: Any) -> "Traced":
        changes.setdefault("code", None)
        if "node" in changes:
            changes.setdefault("stepwise", None)
        return replace(self, **changes)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> "Traced":
        return OPERATIONS["neg"](self)


class Shape(tuple[Size, ...]):
    """`tensor.shape`. It knows the tensor, so that `len` can be guarded."""

    tensor: Traced


def lifted(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    number = value.value if isinstance(value, Host) else value
    if not isinstance(number, int | float):
        raise NoMatch(f"it does arithmetic on a {type(number).__name__}")
    dtype: DType = frozenset([PYTHON_FLOAT] if isinstance(number, float) else [])
    if isinstance(value, Host):
        return Traced(node(SCALAR, detail=value.code), dtype=dtype, code=value.code)
    return Traced(node(CONSTANT, detail=float(number)), dtype=dtype, code=code_of(number))


def combined(result: Node, operands: Sequence[Traced], *, keeps_integers: bool = False) -> Traced:
    """`result`, with the shape and the dtype that PyTorch gives an elementwise operation."""
    markers = {INTEGER, PYTHON_FLOAT}
    everything = frozenset().union(*(operand.dtype for operand in operands))
    # A tensor with no dimensions doesn't widen one that has some.
    dtype = frozenset().union(*(o.dtype for o in operands if o.dims)) - markers
    dtype = dtype or everything - markers or everything
    if INTEGER in dtype and (PYTHON_FLOAT in dtype or not keeps_integers):
        dtype = frozenset([torch.float32])
    return Traced(
        result,
        broadcast(*(operand.dims for operand in operands)),
        frozenset([INTEGER]) if result.op.boolean else dtype,
        frozenset().union(*(operand.reduced for operand in operands)),
    )


def code_of(value: Any) -> Expr:
    """How a reference spells `value`."""
    if isinstance(value, Traced | Host):
        assert value.code is not None
        return value.code
    if isinstance(value, tuple | list):
        items = "".join(f"{{{index}}}, " for index in range(len(value)))
        return Expr(f"({items})", tuple(map(code_of, value)), hint="shape")
    if isinstance(value, float) and not math.isfinite(value):
        return Expr(f'float("{value}")')
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return Expr(repr(value))
    raise NoMatch(f"it computes with a {type(value).__name__}")
