"""Replaying a kernel's programs in Triton's interpreter, without Triton's front end.

Most of the interpreter's time goes to the front end, which checks types and inserts casts. It is a
compiler's, so it never sees data: for the same types and constants it makes the same calls to the
NumPy back end, until the kernel branches or loops on a value. So the calls of one program are kept
on a tape that forks at each such value, and later programs make them directly. A program that
leaves the tape goes back through the front end, which is handed the results so far.

A kernel gets no tape if anything but the back end reads its data, as libdevice and `print` do.
"""

import builtins
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceScanOpInterface, TensorHandle

# A program keeps all of its values until it ends, and a tape keeps its constants.
MOST_BYTES_OF_A_PROGRAM = 2**25
MOST_BYTES_OF_ALL_TAPES = 2**27
BYTES_OF_A_STEP = 500

_BUILDER = interpreter.interpreter_builder
_OPERATIONS = [name for name in dir(_BUILDER) if name.startswith(("create_", "get_"))]
_reduce = ReduceScanOpInterface.apply
_signature = cache(inspect.signature)


class _Step(NamedTuple):
    """A call of `owner.name`. It is looked up each time, so that patches apply."""

    owner: Any
    name: str
    arguments: list[Any]
    slots: list[tuple[int, int]]  # an argument's position, and which earlier value goes there


@dataclass
class _Tape:
    steps: list[_Step] = field(default_factory=list)
    forks: dict[Any, "_Tape"] | None = None  # by the last step's result; None if the program ends


class _Tapes:
    """The first step of each specialisation's tape. None for a kernel that can't have one."""

    def __init__(self) -> None:
        self.starts: dict[object, _Tape | None] = {}
        self.bytes = 0
        self.recording: _Recording | None = None


_tapes = _Tapes()


class Programs:
    """Stands in for a kernel's Python function during one launch."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._key: tuple[object, ...] | None = None
        self._arguments: list[Any] = []
        self.__name__, self.__globals__ = function.__name__, function.__globals__
        self.__signature__ = _signature(function)

    def __call__(self, /, **arguments: Any) -> None:
        if self._key is None:
            self._key = self._function, *map(self._describe, arguments.values())
        if _tapes.bytes > MOST_BYTES_OF_ALL_TAPES:
            _tapes.starts, _tapes.bytes = {}, 0
        if (start := _tapes.starts.setdefault(self._key, _Tape(forks={}))) is None:
            self._function(**arguments)
            return
        values = [*self._arguments, None]  # that None leads to the first fork
        if (left := _replay(start, values)) is None:
            return
        recording = _Recording(values, len(self._arguments) + 1, left)
        recording.run(partial(self._function, **arguments))
        if not recording.is_whole:
            _tapes.starts[self._key] = None

    def _describe(self, argument: Any) -> object:
        """All that the front end knows of an argument."""
        if isinstance(argument, tl.tensor):
            self._arguments.append(argument.handle)
            return tl.tensor, str(argument.type)
        if isinstance(argument, tuple):
            return type(argument), *map(self._describe, argument)
        if isinstance(argument, tl.constexpr):
            return tl.constexpr, self._describe(argument.value)
        if argument is None or isinstance(argument, int | float | str | tl.dtype):
            return repr(argument)  # unlike `==`, it tells 0 from 0.0 and -0.0
        return getattr(argument, "fn", None) or object()  # a Triton function, or else unknown


def value_of(handle: Any) -> Any:
    """A scalar as a Python number, for a branch or a loop."""
    recording = _tapes.recording
    return recording.fork(handle) if recording else _item(handle)


def is_true(handle: Any) -> bool:
    """As in Triton's interpreter, anything but a scalar is true."""
    return bool(_data(handle).size != 1 or value_of(handle))


def _replay(tape: _Tape, values: list[Any]) -> dict[Any, _Tape] | None:
    """Add each step's result to `values`. None at the end; otherwise the forks that it lacks."""
    while tape.forks is not None:
        if values[-1] not in tape.forks:
            return tape.forks
        tape = tape.forks[values[-1]]
        try:
            for owner, name, arguments, slots in tape.steps:
                arguments = arguments.copy()
                for position, slot in slots:
                    arguments[position] = values[slot]
                values.append(getattr(owner, name)(*arguments))
        except Exception:  # the front end will raise it again, from the kernel's own line
            return _NOWHERE
    return None


class _Recording:
    """One program in the front end. The steps that gave `values[first:]` are not done again."""

    def __init__(self, values: list[Any], first: int, forks: dict[Any, _Tape]) -> None:
        self._values, self._next, self._forks = values, first, forks
        self._slots = {id(value): slot for slot, value in enumerate(values[: first - 1])}
        self._constants: dict[int, Any] = {}
        self._answer = None if forks is _NOWHERE else values[-1]
        self._start = self._tape = _Tape()
        self._bytes = self._kept = 0
        self._is_inside = False
        self.is_whole = True

    def run(self, program: Callable[[], None]) -> None:
        def reduce(operation: Any, inputs: Any) -> Any:
            if not (isinstance(inputs, tuple) and all(isinstance(x, tl.tensor) for x in inputs)):
                return _reduce(operation, inputs)
            reduction = partial(_reduce_handles, operation, [x.type for x in inputs])
            return self._call(operator, "call", reduction, *(x.handle for x in inputs))

        hooks = {name: partial(self._build, name) for name in _OPERATIONS}
        with (
            patch.dict(vars(_BUILDER), hooks),
            patch.object(ReduceScanOpInterface, "apply", reduce),
            patch.object(TensorHandle, "data", property(self._read, _set_data), create=True),
            patch.object(_tapes, "recording", self),
        ):
            program()
        if self.is_whole and self._forks is not _NOWHERE:
            self._forks[self._answer] = self._start
            _tapes.bytes += self._kept

    def fork(self, handle: Any) -> Any:
        if self._is_inside or id(handle) in self._constants:
            return _item(handle)
        is_new = self._next >= len(self._values)
        answer = self._call(operator, "call", _item, handle)
        if is_new:
            self._tape.forks = {answer: (after := _Tape())}
            self._tape = after
        return answer

    def _read(self, handle: Any) -> Any:
        self.is_whole &= self._is_inside or id(handle) in self._constants
        return _data(handle)

    def _build(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        if not (self._is_inside or keywords or self._is_constant(name, arguments)):
            return self._call(type(_BUILDER), name, _BUILDER, *arguments)
        self.is_whole &= self._is_inside or not keywords
        result = self._do(partial(getattr(type(_BUILDER), name), _BUILDER, **keywords), arguments)
        if not self._is_inside and self.is_whole:
            for handle in result if isinstance(result, tuple) else [result]:
                self._constants[id(handle)] = handle
                self._count(_size(handle), kept=True)
        return result

    def _is_constant(self, name: str, arguments: tuple[Any, ...]) -> bool:
        """Whether every program gets the same from this call, as from `tl.arange(0, BLOCK) < N`."""
        if name.startswith("get_") or name == "create_make_range":
            return True
        handles = [argument for argument in arguments if isinstance(argument, TensorHandle)]
        known = (id(handle) in self._constants and not handle.dtype.is_ptr() for handle in handles)
        return bool(handles) and all(known) and all(map(self._can_keep, arguments))

    def _can_keep(self, argument: Any) -> bool:
        if isinstance(argument, list | tuple):
            return all(map(self._can_keep, argument))
        is_data = type(argument).__module__ == interpreter.__name__  # a handle, or a descriptor
        return not is_data or argument is _BUILDER or id(argument) in self._constants

    def _call(self, owner: Any, name: str, *arguments: Any) -> Any:
        if self._is_inside or not self.is_whole:
            return self._do(getattr(owner, name), arguments)
        if self._next == len(self._values):
            self._values.append(self._do(getattr(owner, name), arguments))
            slots = {i: self._slots[id(a)] for i, a in enumerate(arguments) if id(a) in self._slots}
            fixed = [None if i in slots else argument for i, argument in enumerate(arguments)]
            self._tape.steps.append(_Step(owner, name, fixed, [*slots.items()]))
            self.is_whole = all(map(self._can_keep, fixed))  # not if NumPy made one behind our back
            self._count(BYTES_OF_A_STEP, kept=True)
        slot, self._next = self._next, self._next + 1
        result = self._values[slot]
        self._count(_size(result), kept=False)
        if isinstance(result, TensorHandle | tl.tensor | tuple):
            self._slots[id(result)] = slot
        if isinstance(result, tl.tensor):
            self._call(builtins, "getattr", result, "handle")
        for index in range(len(result)) if isinstance(result, tuple) else ():
            self._call(operator, "getitem", result, index)
        return result

    def _do(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        before, self._is_inside = self._is_inside, True
        try:
            return function(*arguments)
        finally:
            self._is_inside = before

    def _count(self, size: int, *, kept: bool) -> None:
        self._bytes += size
        self._kept += size * kept
        if self._bytes > MOST_BYTES_OF_A_PROGRAM and self._next == len(self._values):
            self.is_whole = False


_NOWHERE: dict[Any, _Tape] = {}


def _data(handle: Any) -> Any:
    """`handle.data`, unseen by a recording."""
    return vars(handle)["data"]


def _set_data(handle: Any, data: Any) -> None:
    vars(handle)["data"] = data


def _item(handle: Any) -> Any:
    return _data(handle).item()


def _size(value: Any) -> int:
    return _data(value).nbytes if isinstance(value, TensorHandle) else 0


def _reduce_handles(operation: Any, types: list[Any], *handles: Any) -> Any:
    return _reduce(operation, tuple(map(tl.tensor, handles, types)))
