"""A list of calls, each of which takes its arguments from a list of values and adds its result."""

import functools
from collections.abc import Sequence
from operator import add, itemgetter
from typing import Any, Callable, Optional

from torch import Tensor

_LARGEST_SCRATCH, _ALIGNMENT = 2**22, 512  # in bytes


class Tape:
    """The values are the inputs, then the addresses of the first `tensors`, and then `constants`.

    A place is an index into them.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        present = [place for place, tensor in enumerate(tensors) if tensor is not None]
        inputs = len(tensors)
        self.addresses = {place: inputs + index for index, place in enumerate(present)}
        self.first_constant = inputs + len(present)
        self.constants: list[Any] = []  # with None where a step puts its result
        self.steps: list[tuple[int, Callable[..., Any], Callable[[list], Sequence]]] = []
        self.aliased_inputs: list[tuple[int, int]] = []  # a replay needs the same aliasing
        self.dtype = tensors[0].dtype
        self.new: dict[int, Tensor] = {}  # by place, until `finish`

    def play(self, values: list[Any]) -> Any:
        values += self.constants
        for place, step, arguments in self.steps:
            values[place] = step(*arguments(values))
        return values[-1]

    def constant(self, value: Any) -> int:
        self.constants.append(value)
        return self.first_constant + len(self.constants) - 1

    def step(self, function: Any, places: list[int], place: Optional[int] = None) -> int:
        # For fewer than two places, only a slice gives a sequence.
        few = slice(places[0], places[0] + 1) if places else slice(0)
        place = self.constant(None) if place is None else place
        self.steps.append((place, function, itemgetter(*places if len(places) > 1 else [few])))
        return place

    def allocate(self, tensor: Tensor) -> int:
        """A place for an empty tensor like this one, which is on the first input's device."""
        place = self.constant(None)
        self.new[place] = tensor
        return place

    def address(self, place: int) -> int:
        if place not in self.addresses:
            is_new = place in self.new  # `finish` then finds its address
            found = self.constant(None) if is_new else self.step(Tensor.data_ptr, [place])
            self.addresses[place] = found
        return self.addresses[place]

    def finish(self, result: int, handed: set[int]) -> None:
        """Put the allocations before the steps. `handed` are the places that torch calls take.

        Any other new tensor is only scratch space for launches, and small ones share a buffer.
        """
        later, self.steps, offsets, size = self.steps, [], {}, 0
        for place, tensor in self.new.items():
            if place in handed or not tensor.is_contiguous() or tensor.nbytes > _LARGEST_SCRATCH:
                self._make(place, tensor)
            elif place in self.addresses:
                offsets[place], size = size, size + tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        if offsets:
            buffer = self.step(Tensor.new_empty, [0, self.constant(size // self.dtype.itemsize)])
            start = self.step(Tensor.data_ptr, [buffer])
            for place, offset in offsets.items():
                self.step(add, [start, self.constant(offset)], self.addresses[place])
        self.new.clear()
        self.steps += later
        self.step(_same, [result])

    def _make(self, place: int, tensor: Tensor) -> None:
        new, sizes = Tensor.new_empty, tensor.shape or [()]
        if not tensor.is_contiguous():
            new, sizes = Tensor.new_empty_strided, (tensor.shape, tensor.stride())
        if tensor.dtype != self.dtype:
            new = functools.partial(new, dtype=tensor.dtype)
        self.step(new, [0, *map(self.constant, sizes)], place)
        if place in self.addresses:
            self.step(Tensor.data_ptr, [place], self.addresses[place])


def _same(value: Any) -> Any:
    return value
