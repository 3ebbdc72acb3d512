"""Watching a function's torch calls and launches, and writing them on a tape."""

import functools
from collections.abc import Sequence
from operator import getitem
from typing import Any, Callable, Optional

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from .runtime import autocast_dtype, leaves, recording
from .tape import Tape

# What a function may ask of a tensor, since every replay would get the same answer.
_QUESTIONS = {"shape", "size", "ndim", "dim", "numel", "stride", "is_contiguous", "_base"}
_QUESTIONS |= {"dtype", "element_size", "device", "get_device", "is_cuda", "is_cpu"}
_ALLOCATORS = {"new_empty", "new_empty_strided", "empty_like"}


class Recorder(TorchFunctionMode):
    """Calls a tensor "seen" if it is one of `tensors`, or a result from them."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self.tape, self.is_complete = Tape(tensors), True
        self.places: dict[int, int] = {}  # by id
        for place, value in enumerate(tensors):
            if value is not None and self.places.setdefault(id(value), place) != place:
                self.tape.aliased_inputs.append((self.places[id(value)], place))
        self.first, self.device, self.stream = tensors[0], tensors[0].device, 0
        self.modes = self._modes()
        self.questions = _QUESTIONS | ({"requires_grad"} if torch.is_grad_enabled() else set())
        self.handed: set[int] = set()
        self.kept: list[Any] = []  # so that nothing else takes their ids

    def record(self, call: Callable[[], Any]) -> tuple[Any, Optional[Tape]]:
        """The call's result, and its tape unless that would leave something out."""
        recording.recorder = self
        try:
            with self:
                result = call()
        finally:
            recording.recorder = None
        self.tape.finish(self._place(result), self.handed)
        return result, self.tape if self.is_complete else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if recording.recorder is not self:
            return result
        self._require_same_modes()
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        takes_seen = bool(args) and self._is_seen(args[0])
        if not self._varies(result):
            self.is_complete &= takes_seen and name in self.questions
        elif takes_seen and name in _ALLOCATORS and result.device == self.device:
            self._keep(result, self.tape.allocate(result))
        elif not (takes_seen and name == "contiguous" and result is args[0]):
            results = self._call(func, args, kwargs or {}, result)
            # With indices or flags, a later shape could depend on the values.
            self.is_complete &= "unique" not in name and all(map(Tensor.is_floating_point, results))
        return result

    def launch(self, launch: Any, programs: int, tensors: Sequence[Any], scalars: tuple) -> None:
        direct, tape = self._unrecorded(launch, programs, tensors, *scalars), self.tape
        # A TMA descriptor embeds a pointer, so its launch can't be replayed.
        self.is_complete &= all(map(self._is_seen, leaves(tensors)))
        if direct is None or not self.is_complete:
            tape.step(launch, [*map(self._place, (programs, tensors, *scalars))])
            return
        self.stream = self.stream or tape.step(
            direct.current_stream, [tape.constant(direct.device)]
        )
        places = [
            *map(tape.constant, (programs, 1, 1)),
            self.stream,
            *map(tape.constant, direct.code),
        ]
        places += map(self._address, tensors)
        tape.step(direct.run, [*places, *map(tape.constant, (*scalars, *launch.constants))])

    def _address(self, operand: Any) -> int:
        tape = self.tape
        if type(operand) is tuple:
            return tape.step(_as_tuple, [*map(self._address, operand)])
        return tape.constant(None) if operand is None else tape.address(self.places[id(operand)])

    def _unrecorded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """With no trace of the recorder, so that it takes the path that it will in a replay."""
        self._require_same_modes()
        recording.recorder = None
        try:
            with _pop_mode_temporarily():
                return function(*args, **kwargs)
        finally:
            recording.recorder = self

    def _modes(self) -> tuple:
        return torch.is_grad_enabled(), autocast_dtype(self.first)

    def _require_same_modes(self) -> None:
        """A tape can't switch grad mode or autocast. So it can't hold an autograd node either."""
        self.is_complete &= self._modes() == self.modes

    def _call(self, function: Any, args: Sequence, kwargs: dict, result: Any) -> list[Tensor]:
        """Write a step, and return the tensors in its result."""
        if self._varies(kwargs):
            function = functools.partial(_call_by_name, function, len(args), [*kwargs])
            args = (*args, *kwargs.values())
        elif kwargs:
            function = functools.partial(function, **kwargs)
        places, before = [*map(self._place, args)], len(self.kept)
        self._keep(result, self.tape.step(function, places))
        return self.kept[before:]

    def _keep(self, result: Any, place: int) -> None:
        if isinstance(result, Tensor):
            self.kept.append(result)
            self.places[id(result)] = place
        elif self._varies(result):
            for index, item in enumerate(result):
                self._keep(item, self.tape.step(getitem, [place, self.tape.constant(index)]))

    def _is_seen(self, value: Any) -> bool:
        return id(value) in self.places

    def _varies(self, value: Any) -> bool:
        if isinstance(value, (list, tuple, dict)):
            return any(map(self._varies, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Tensor)

    def _place(self, value: Any) -> int:
        tape = self.tape
        if not self._varies(value):
            return tape.constant(value)
        if type(value) in (list, tuple):
            places = [*map(self._place, value)]
            return tape.step(_as_list if type(value) is list else _as_tuple, places)
        self.is_complete &= self._is_seen(value)
        place = self.places.get(id(value), 0)
        self.handed.add(place)
        return place


def _as_list(*items: Any) -> list[Any]:
    return [*items]


def _as_tuple(*items: Any) -> tuple:
    return items


def _call_by_name(function: Any, positional: int, names: list[str], *arguments: Any) -> Any:
    return function(*arguments[:positional], **dict(zip(names, arguments[positional:])))
