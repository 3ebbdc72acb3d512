"""Recording a function's torch calls and launches on a tape, for `replay.py`."""

import functools
import weakref
from collections.abc import Sequence
from operator import getitem, itemgetter
from typing import Any, Callable, NamedTuple, Optional

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .runtime import recording

# What a function may ask of a tensor, since every replay would get the same answer.
_QUESTIONS = {"shape", "size", "ndim", "dim", "numel", "stride", "is_contiguous", "_base"}
_QUESTIONS |= {"dtype", "element_size", "device", "get_device", "is_cuda", "is_cpu"}


class Tape(NamedTuple):
    """Works on one list: the inputs, the addresses of those that are tensors, and `constants`."""

    steps: list[tuple[int, Callable[..., Any], Callable[[list], Sequence]]]  # result's place first
    constants: list[Any]  # with None where a step puts its result
    twins: list[tuple[int, int]]  # inputs that were one object, which the steps can't tell apart


class Recorder(TorchFunctionMode):
    def __init__(self, tensors: Sequence[Optional[Tensor]], unseen: Sequence[Any]) -> None:
        super().__init__()
        self.tape, self.is_complete = Tape([], [], []), True
        self.places: dict[int, int] = {}  # by id
        for place, value in enumerate((*tensors, *unseen)):
            if value is not None and self.places.setdefault(id(value), place) != place:
                self.tape.twins.append((self.places[id(value)], place))
        self.unseen = {id(value) for value in unseen if value is not None}
        present = [place for place, tensor in enumerate(tensors) if tensor is not None]
        inputs = len(tensors) + len(unseen)
        self.addresses = {place: inputs + index for index, place in enumerate(present)}
        self.first_constant = inputs + len(present)
        self.streams: dict[int, int] = {}
        self.kept: list[Any] = []  # so that nothing else takes their ids

    def record(self, call: Callable[[], Any]) -> tuple[Any, Optional[Tape]]:
        """The call's result, and its tape unless that would leave something out."""
        recording.recorder = self
        try:
            with self:
                result = call()
        finally:
            recording.recorder = None
        self._step(_same, [self._place(result)])
        return result, self.tape if self.is_complete else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if recording.recorder is self:
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            if not self._varies(result):
                self.is_complete &= name in _QUESTIONS and self._is_seen(args[0])
            elif not (name == "contiguous" and result is args[0] and self._is_seen(result)):
                self._call(func, args, kwargs or {}, result, may_pass_unseen=False)
        return result

    def launch(self, launch: Any, programs: int, tensors: Sequence[Any], scalars: tuple) -> None:
        direct = self._unrecorded(launch, programs, tensors, *scalars)
        # A descriptor isn't seen: it holds an address.
        self.is_complete &= all(tensor is None or self._is_seen(tensor) for tensor in tensors)
        if direct is None:
            self._step(launch, [*map(self._place, (programs, tensors, *scalars))])
            return
        if direct.device not in self.streams:
            device = self._constant(direct.device)
            self.streams[direct.device] = self._step(direct.current_stream, [device])
        places = [*map(self._constant, (programs, 1, 1)), self.streams[direct.device]]
        places += [*map(self._constant, direct.code), *map(self._address, tensors)]
        self._step(direct.run, [*places, *map(self._constant, (*scalars, *launch.constants))])

    def outside(self, function: Any, args: Sequence, kwargs: dict, *, seen: bool) -> Any:
        """Make a call that each replay makes too. If `seen`, its results keep their shapes."""
        result = self._unrecorded(function, *args, **kwargs)
        before = len(self.kept)
        self._call(function, args, kwargs, result, may_pass_unseen=True)
        self.unseen.update(() if seen else map(id, self.kept[before:]))
        return result

    def stand_in(self, value: Any, method: str) -> Any:
        """For an unseen input. `method` is called `outside`, and any other use spoils the tape."""
        watched: Any = object.__new__(_stand_in_class(value.__class__))
        object.__setattr__(watched, "real", (value, method))
        self.kept.append(watched)
        self.places[id(watched)] = self.places[id(value)]
        self.unseen.add(id(watched))
        return watched

    def _unrecorded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        recording.recorder = None
        try:
            return function(*args, **kwargs)
        finally:
            recording.recorder = self

    def _call(
        self, function: Any, args: Sequence, kwargs: dict, result: Any, may_pass_unseen: bool
    ) -> None:
        if not self._varies([*kwargs.values()]):
            function, kwargs = functools.partial(function, **kwargs) if kwargs else function, {}
        else:
            function = functools.partial(_call_by_name, function, len(args), [*kwargs])
        places = [self._place(value, may_pass_unseen) for value in (*args, *kwargs.values())]
        self._keep(result, self._step(function, places))

    def _keep(self, result: Any, place: int) -> None:
        if isinstance(result, Tensor):
            self.kept.append(result)
            self.places[id(result)] = place
        elif self._varies(result):
            for index, item in enumerate(result):
                self._keep(item, self._step(getitem, [place, self._constant(index)]))

    def _is_seen(self, value: Any) -> bool:
        return id(value) in self.places and id(value) not in self.unseen

    def _varies(self, value: Any) -> bool:
        if isinstance(value, (list, tuple, dict)):
            return any(map(self._varies, value.values() if isinstance(value, dict) else value))
        return isinstance(value, Tensor) or id(value) in self.unseen

    def _place(self, value: Any, may_be_unseen: bool = False) -> int:
        if isinstance(value, nn.Module):  # a tape mustn't keep a replaced module's weights alive
            return self._step(weakref.ref.__call__, [self._constant(weakref.ref(value))])
        if not self._varies(value):
            return self._constant(value)
        if type(value) is dict:
            places = [self._place(item, may_be_unseen) for item in value.values()]
            return self._step(functools.partial(_call_by_name, dict, 0, [*value]), places)
        if type(value) in (list, tuple):
            places = [self._place(item, may_be_unseen) for item in value]
            return self._step(_as_list if type(value) is list else _as_tuple, places)
        self.is_complete &= id(value) in self.places if may_be_unseen else self._is_seen(value)
        return self.places.get(id(value), 0)

    def _address(self, tensor: Any) -> int:
        place = self._place(tensor)
        if tensor is not None and place not in self.addresses:
            self.addresses[place] = self._step(Tensor.data_ptr, [place])
        return self.addresses.get(place, place)

    def _constant(self, value: Any) -> int:
        self.tape.constants.append(value)
        return self.first_constant + len(self.tape.constants) - 1

    def _step(self, step: Callable[..., Any], places: list[int]) -> int:
        # For fewer than two places, only a slice gives a sequence.
        few = slice(places[0], places[0] + 1) if places else slice(0)
        arguments = itemgetter(*places) if len(places) > 1 else itemgetter(few)
        place = self._constant(None)
        self.tape.steps.append((place, step, arguments))
        return place


@functools.cache
def _stand_in_class(kind: type) -> type:
    """A subclass, so that `isinstance` gives the same answers."""

    def read(self: Any, name: str) -> Any:
        (value, method), recorder = object.__getattribute__(self, "real"), recording.recorder
        if recorder is not None and name == method:
            return lambda *a, **k: recorder.outside(_call_method, (value, name, *a), k, seen=False)
        if recorder is not None and name != "__class__":
            recorder.is_complete = False
        return getattr(value, name)

    def write(self: Any, name: str, item: Any) -> None:
        read(self, "__setattr__")(name, item)

    return type(kind.__name__, (kind,), {"__getattribute__": read, "__setattr__": write})


def _same(value: Any) -> Any:
    return value


def _as_list(*items: Any) -> list[Any]:
    return [*items]


def _as_tuple(*items: Any) -> tuple:
    return items


def _call_method(value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(value, name)(*args, **kwargs)


def _call_by_name(function: Any, positional: int, names: list[str], *arguments: Any) -> Any:
    return function(*arguments[:positional], **dict(zip(names, arguments[positional:])))
