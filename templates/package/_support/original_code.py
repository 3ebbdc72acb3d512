"""Telling whether a class that the package can't import still has the code that it was made from.

A path names a piece of that code from the module: `forward.swish.BETA` is the global `BETA` of the
global `swish` of its `forward`, and `forward^` is what `super().forward` calls. Each path has the
`marks` of what was there.
"""

import functools
import hashlib
import operator
from collections.abc import Mapping
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Optional

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .stock_code import fingerprint, function_name, home_of

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device, slice, type(...))
_NO_STATE = (*_PLAIN, ModuleType, torch.Tensor, Enum)
_DEEPEST = 4

_passed: dict[str, list[Any]] = {}  # by marks, what was last found to have them


class Watched(NamedTuple):
    """For `Stock.code`."""

    marks: Mapping[str, str]  # by path

    def changed_path(self, module: nn.Module) -> Optional[str]:
        """The first at which the module's code isn't what it was."""
        has_marks = _has_marks_when_traced if is_dynamo_compiling() else _has_marks
        for path, expected in self.marks.items():
            if not has_marks(found_at(module, path), expected):
                return path
        return None


def found_at(module: nn.Module, path: str) -> Any:
    found: Any = module
    for name in path.split("."):
        if type(found) is FunctionType:
            found = global_of(found, name)
        elif not isinstance(found, nn.Module):
            found = getattr(found, name, None)
        elif name == "forward":  # the instance's own may be a kernel
            found = type(found).forward
        elif "^" in name:
            found = _inherited(found, name.rstrip("^"), name.count("^"))
        else:
            found = getattr(found, name, None)
        found = found.__func__ if isinstance(found, MethodType) else found
    return found


def _inherited(module: nn.Module, name: str, steps: int) -> Any:
    bases = [base for base in type(module).__mro__ if name in base.__dict__]
    return getattr(bases[steps], name) if steps < len(bases) else None


def base_named(module: nn.Module, name: str) -> Any:
    for base in type(module).__mro__:
        if base.__name__ == name:
            return base
    return None


def global_of(function: Any, name: str) -> Any:
    if name in function.__code__.co_freevars:
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    return function.__globals__.get(name)


def its_global(module: nn.Module, name: str) -> Any:
    """What `name` means now in the file of the module's own `forward`."""
    forward = type(module).forward
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    return global_of(forward, name)


def marks(value: Any) -> str:
    """By its source, which any Python reads alike, and by its bytecode, for code with no file."""
    return " ".join(dict.fromkeys(_mark(value, by_source) for by_source in (True, False)))


def _has_marks(value: Any, expected: str) -> bool:
    if type(value) is FunctionType:
        parts = [value, value.__code__, value.__defaults__]
        parts += (value.__kwdefaults__ or {}).values()
    else:
        parts = [value]
    if (last := _passed.get(expected)) and all(map(operator.is_, parts, last)):
        return True
    known = expected.split(" ")
    if _mark(value, False) not in known and _mark(value, True) not in known:
        return False
    if _is_fixed(value):  # marking takes longer than a small launch
        _passed[expected] = parts
    return True


def _is_fixed(value: Any) -> bool:
    """Whether it can change only by being replaced, or a function by having its parts replaced."""
    if type(value) is FunctionType:
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return _is_fixed(defaults) and not hasattr(value, "__wrapped__")
    if type(value) is tuple:
        return all(map(_is_fixed, value))
    return isinstance(value, (*_PLAIN, ModuleType, type, BuiltinFunctionType))


def _has_marks_when_traced(value: Any, expected: str) -> bool:
    return _constant_has_marks(_pinned(value), expected)


def _pinned(value: Any) -> Any:
    """`torch.compile` may make a variable of a number. This makes its graph guard on the value."""
    if type(value) in (int, float):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        return guard_scalar(value)
    if isinstance(value, dict):
        return {key: _pinned(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_pinned(item) for item in value]
    if isinstance(value, nn.Module) or not (callable(value) or isinstance(value, _NO_STATE)):
        _constant_has_marks(_pinned(_state(value)), "")
    return value


def _state(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    return {key: item for key, item in found.items() if not key.startswith("_")}


@torch.compiler.assume_constant_result
def _constant_has_marks(value: Any, expected: str) -> bool:
    return _has_marks(value, expected)


def _mark(value: Any, by_source: bool) -> str:
    text = _described(value, by_source, 0)
    return text if len(text) <= 24 and " " not in text and "(" not in text else _hash(text)


def _described(value: Any, by_source: bool, depth: int) -> str:
    if isinstance(value, _PLAIN):
        return ascii(value)
    if isinstance(value, Enum):
        return f"{value.name}={value.value!a}"
    if isinstance(value, (ModuleType, type)):
        return value.__name__.rpartition(".")[2]
    if depth > _DEEPEST:
        return type(value).__name__
    parts: Any
    if isinstance(value, FunctionType):
        name = _function_mark(value, value.__code__, by_source)
        parts = [value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)]
        if name == value.__qualname__ or not any(parts):
            return name
    elif isinstance(value, (tuple, list, dict)):
        name, parts = "", value.items() if isinstance(value, dict) else value
    elif isinstance(value, torch.Tensor):
        name, parts = str(value.dtype), [value.tolist()]
    elif isinstance(value, functools.partial):
        name, parts = "partial", [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        name, parts = "method", [value.__func__, value.__self__]
    elif hasattr(value, "__dict__"):
        name, parts = type(value).__name__, [_state(value), getattr(type(value), "forward", None)]
    else:
        return (callable(value) and function_name(value)) or ascii(value)
    return f"{name}({','.join(_described(part, by_source, depth + 1) for part in parts)})"


@functools.lru_cache(maxsize=1024)
def _function_mark(function: Any, code: CodeType, by_source: bool) -> str:
    """Reloading may give a function new code. Torch's text differs between its releases."""
    if home_of(function).startswith("torch.") and not hasattr(function, "__wrapped__"):
        return function.__qualname__
    bare = FunctionType(code, function.__globals__, closure=function.__closure__)
    return (by_source and fingerprint(bare)) or _hash(ascii(_bytecode(code)))


def _bytecode(value: Any) -> Any:
    if not isinstance(value, CodeType):
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else value
    names = value.co_names, value.co_varnames, value.co_freevars
    counts = value.co_argcount, value.co_kwonlyargcount, getattr(value, "co_exceptiontable", b"")
    return value.co_code, names, counts, [*map(_bytecode, value.co_consts)]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
