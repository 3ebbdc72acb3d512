"""Applying an entry of the table of operations to traced values."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import torch

from ...plan.probing import NoMatch
from ..code import Expr, name_operands
from . import activations, losses, norms, pools, views  # noqa: F401  (a file adds its entries)
from .dtypes import applied, call
from .operations import WIDENED_BY_AUTOCAST, power
from .recording import Recording, computed
from .values import AUTOCAST, OPERATIONS, Host, Traced, code_of, lifted

_NAMESPACES = {
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
    "F": torch.nn.functional,
    "torch": torch,
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # NumPy's spellings, which torch accepts
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_PARTS = {"chunk", "split", "narrow", "unbind", "glu"}
_MATMULS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}
# Of eager PyTorch, where one call takes several.
_LAUNCHES = {"group_norm": 3, "logsumexp": 9, "mse_loss": 2, "smooth_l1_loss": 2, "kl_div": 4}


class _Extremes(NamedTuple):
    """What `max` and `min` give along a dimension. Code that uses the indices is refused."""

    values: Traced
    indices: object = object()


@functools.cache
def _functions() -> dict[Any, tuple[str, str]]:
    """Each torch function that has an entry, with its spelling and the entry's name."""
    return {
        function: (f"{prefix}.{name}", name)
        for prefix, namespace in _NAMESPACES.items()
        for name in OPERATIONS
        if inspect.isroutine(function := getattr(namespace, name, None))
    }


def call_function(recording: Recording, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
    if function is torch.max or function is torch.min:
        return call_method(recording, function.__name__, args, kwargs)
    if function not in _functions():
        raise _unknown(getattr(function, "__name__", str(function)))
    spelling, name = _functions()[function]
    name = "_linalg_norm" if function is torch.linalg.norm else name
    return _apply(recording, name, args, kwargs, lambda places: f"{spelling}({', '.join(places)})")


def call_method(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> Any:
    if name in ("max", "min") and len(args) == 1 and not kwargs:  # ties share the gradient
        return _apply(recording, f"a{name}", args, kwargs, lambda p: f"{p[0]}.{name}()")
    if name in ("max", "min") and not any(
        isinstance(other, Traced) for other in (*args[1:], *kwargs.values())
    ):
        spelling = f"{{}}.{name}({{}}).values"
        values = _apply(
            recording, f"_{name}", args, kwargs, lambda p: spelling.format(p[0], ", ".join(p[1:]))
        )
        return _Extremes(values)
    if name.endswith("_") and name[:-1] in OPERATIONS:
        return in_place(recording, args[0], call_method(recording, name[:-1], args, kwargs))
    if name == "where" and len(args) == 3:  # the method takes the condition second
        return call_function(recording, torch.where, (args[1], args[0], args[2]), kwargs)
    return _apply(recording, name, args, kwargs, lambda p: f"{p[0]}.{name}({', '.join(p[1:])})")


def in_place(recording: Recording, old: Traced, new: Traced) -> Traced:
    new = call_method(recording, "type_as", (new, old), {})
    recording.overwrite(old)
    return new


def call_operator(recording: Recording, name: str, template: str, *args: Any) -> Traced:
    return _apply(recording, name, args, {}, lambda places: template, maths=template)


def _unknown(name: str) -> NoMatch:
    if name in _MATMULS or "conv" in name or "attention" in name:
        return NoMatch(f"`{name}` is a matmul, which PyTorch's own kernels do well")
    if name in _PARTS:
        return NoMatch(f"`{name}` takes parts of a tensor, which a kernel needs as its arguments")
    if name in ("argmax", "argmin"):
        return NoMatch(f"`{name}` gives indices, and a kernel's results are floats")
    if name in ("cumsum", "cumprod"):
        return NoMatch(f"`{name}` is a scan, in which each result needs the one before")
    if name == "apply":
        return NoMatch("it calls an autograd Function, whose backward may be anything")
    if "dropout" in name or "rand" in name:
        return NoMatch(f"`{name}` has to draw PyTorch's own random numbers")
    return NoMatch(f"`{name}` isn't among the elementwise and row operations that can be derived")


def _apply(
    recording: Recording, name: str, args: Sequence[Any], kwargs: Any, spell: Any, maths: str = ""
) -> Traced:
    if name not in OPERATIONS:
        raise _unknown(name)
    entry = OPERATIONS[name]
    kwargs = {_KEYWORDS.get(key, key): v for key, v in kwargs.items() if key != "_stacklevel"}
    signature = inspect.signature(entry)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        raise NoMatch(f"it calls `{name}` with arguments that can't be derived") from None
    parameters = list(signature.parameters.values())
    given = [
        *((None, parameters[min(i, len(parameters) - 1)], value) for i, value in enumerate(args)),
        *((key, signature.parameters[key], value) for key, value in kwargs.items()),
    ]
    recording.require_intact(*(value for _, _, value in given))
    if any(p.name == "inplace" and getattr(value, "value", value) for _, p, value in given):
        recording.overwrite(given[0][2])
    if entry in (views.reshape, views.reshape_as):  # it may be dropped, or spelt for this rank
        recording.read_a_shape = True
    ready = [
        (key, _prepared(recording, parameter, value))
        for key, parameter, value in given
        if parameter.name != "inplace"
    ]
    is_view = entry.__module__ == views.__name__
    result = call(entry, ready) if is_view else applied(recording, entry, ready)
    if any(result is value for _, value in ready):
        return result
    recording.launches += _LAUNCHES.get(name, not is_view)
    recording.steps.add(name)
    if name in WIDENED_BY_AUTOCAST and any(isinstance(member, str) for member in result.dtype):
        result = result.but(dtype=result.dtype | {AUTOCAST}, code=result.code)
    if result.code is not None:
        return result
    places = [f"{key}={{{i}}}" if key else f"{{{i}}}" for i, (key, _) in enumerate(ready)]
    operands = [p for p, (_, value) in zip(places, ready, strict=True) if isinstance(value, Traced)]
    if name in _CASTS or is_view:
        maths = "{0}"
    elif entry is power:
        maths = "{0} ** {1}"
    if result.node.op.name == name:
        name_operands([code_of(value) for _, value in ready], result.node.op.roles)
    code = Expr(
        spell(places),
        tuple(code_of(value) for _, value in ready),
        hint="converted" if name in _CASTS else result.node.op.hint or f"{name.lstrip('_')}_value",
        maths=maths or f"{name.lstrip('_')}({', '.join(operands)})",
    )
    return result.but(code=code)


def _prepared(recording: Recording, parameter: inspect.Parameter, value: Any) -> Any:
    kinds = (parameter.annotation, *get_args(parameter.annotation))
    if isinstance(value, Host) and value.value is None:
        value = recording.fixed(value)
    if parameter.name == "exponent" and not isinstance(value, Traced):
        return recording.fixed(value)
    if Traced in kinds:
        if type(None) in kinds and isinstance(value, Traced):
            recording.note_optional(value)
        return None if value is None and type(None) in kinds else lifted(value)
    if parameter.name == "normalized_shape" and isinstance(value, Host):
        recording.fixed(computed("len({0})", len, value))
    if Host in kinds:
        return value
    if isinstance(value, Traced):
        raise NoMatch(f"its `{parameter.name}` is a tensor")
    return recording.fixed(value)
