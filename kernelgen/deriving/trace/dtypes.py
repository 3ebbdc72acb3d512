"""Where a kernel's float32 wouldn't do for PyTorch's dtypes.

Extra precision only helps a smooth step. A step that jumps, such as a comparison or `floor`, has to
see the very value that PyTorch holds. And float32 neither holds a large integer nor wraps around.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.probing import NoMatch
from ..code import Expr
from .recording import Recording
from .values import (
    CONSTANT,
    INPUT,
    INTEGER,
    OPERATIONS,
    PYTHON_FLOAT,
    ROUND,
    SCALAR,
    DType,
    Node,
    Traced,
    combined,
    node,
)

Arguments = Sequence[tuple[str | None, Any]]  # each with its keyword

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TESTS_OF_ZERO = ("bool", "logical_and", "logical_or", "logical_not")
_JUMPS = (*_COMPARISONS, "sign", "floor", "ceil", "round", "hardshrink", "threshold")
_CLAMPS = ("clamp", "clamp_min", "clamp_max")  # their gradients jump at the bounds
LARGEST_INTEGER = 2**24 - 1  # that float32 tells from the next


def applied(recording: Recording, entry: Callable[..., Traced], arguments: Arguments) -> Traced:
    """`entry`'s result, for a step that computes something."""
    given = arguments
    if _is_among(entry, (*_JUMPS, *_CLAMPS)):
        arguments = _in_one_dtype(arguments)
    result, stepwise = call(entry, arguments), call(entry, _stepwise(arguments))
    if any(result is value for _, value in given):
        return result
    if INTEGER in result.dtype:
        _require_exact(recording, entry, [v for _, v in given if isinstance(v, Traced)])
    if result.node.op.boolean or _is_among(entry, _JUMPS):
        recording.jumps = True
        return result.but(node=stepwise.node)
    return result.but(stepwise=_rounded(stepwise.node, result.dtype), code=result.code)


def call(entry: Callable[..., Traced], arguments: Arguments) -> Traced:
    return entry(*(v for key, v in arguments if not key), **{key: v for key, v in arguments if key})


def _is_among(entry: Any, names: Sequence[str]) -> bool:
    return any(entry is OPERATIONS[name] for name in names)


def _stepwise(arguments: Arguments) -> Arguments:
    return [
        (key, v.but(node=v.stepwise, code=v.code) if isinstance(v, Traced) and v.stepwise else v)
        for key, v in arguments
    ]


def _in_one_dtype(arguments: Arguments) -> Arguments:
    """PyTorch first rounds a number to the tensor's dtype: in float16, -9999 is -10000."""
    operands = [value for _, value in arguments if isinstance(value, Traced)]
    common = combined(node(CONSTANT, detail=0.0), operands, keeps_integers=True).dtype

    def converted(value: Any) -> Any:
        if not isinstance(value, Traced) or (value.dtype and value.dtype <= common):
            return value
        return value.but(node=_rounded(value.stepwise or value.node, common), code=value.code)

    return [(key, converted(value)) for key, value in arguments]


def _rounded(value: Node, dtype: DType) -> Node:
    if not dtype or dtype & {torch.float32, INTEGER, PYTHON_FLOAT} or value.op.boolean:
        return value
    if value.op is CONSTANT and all(
        torch.tensor(value.detail, dtype=half).item() == value.detail
        for half in (torch.float16, torch.bfloat16)
    ):
        return value
    is_rounded = value.op is ROUND and value.detail == dtype
    return value if is_rounded else node(ROUND, value, detail=dtype)


def _require_exact(recording: Recording, entry: Any, operands: list[Traced]) -> None:
    """For a step that gives integers or booleans. It may compare integers with a small number."""
    integers = [x for x in operands if INTEGER in x.dtype and not x.node.op.boolean]
    others = [x for x in operands if x not in integers]
    if not integers or _is_among(entry, (*_TESTS_OF_ZERO, "to")):
        return
    if not (_is_among(entry, _COMPARISONS) and others):
        raise NoMatch("it computes with integers, which a kernel's float32 wouldn't keep exact")
    if others[0].dtype - {INTEGER}:  # beside a float, PyTorch converts the integers too
        return
    given, number = integers[0].node, others[0].node
    held = recording.leaves[given.detail].example.dtype if given.op is INPUT else torch.int64
    least = max(torch.iinfo(held).min, -LARGEST_INTEGER)
    most = min(torch.iinfo(held).max, LARGEST_INTEGER)
    if number.op is CONSTANT and not least <= number.detail <= most:
        raise NoMatch("it compares integers with a number that float32 or their dtype can't hold")
    if number.op is SCALAR:
        recording.guards.append(Expr(f"{least} <= {{0}} <= {most}", (number.detail,)))
