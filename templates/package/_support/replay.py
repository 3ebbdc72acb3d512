"""Doing again what a function did to tensors, without the Python code that decided it.

Where the host is the limit, most of its time goes to choosing kernels and checking their arguments.
Those choices are the same at every step, so they are made once, and recorded on a tape.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Callable, Optional

import torch

from .recorder import Recorder
from .runtime import called_at_each_replay, is_dispatch_observed, recording
from .tape import Tape

MOST_TAPES = 256  # of one function. Each new sequence length takes one.


class Tapes(dict[tuple, Optional[Tape]]):
    """The tapes of one function, with None where it has to be called."""

    def run(
        self, call: Callable[[], Any], settings: Hashable, tensors: Sequence, unseen: Sequence = ()
    ) -> Any:
        """The result of `call()`, from its tape if it has one. `tensors` are plain, or None.

        What it does must follow from `settings` and from the tensors' shapes, strides, dtypes,
        devices and need of gradients. `unseen` values, such as a mask or a cache, may change shape
        between calls, so it may pass them on but not look at them. If it reads a tensor's values or
        its address, or uses a tensor that isn't listed, it is called every time.
        """
        if recording.recorder is not None:  # the caller's tape takes these steps
            return call()
        if is_dispatch_observed():  # a recording and its replay allocate differently
            return call()
        traits: list[Any] = [settings, tensors[0].is_cuda and torch.cuda.current_device()]
        values = [*tensors, *unseen]
        for tensor in tensors:
            if tensor is None:
                traits.append(None)
            else:
                address, layout = tensor.data_ptr(), tensor.is_contiguous() or tensor.stride()
                traits += (tensor.shape, layout, tensor.dtype, tensor.get_device(), address % 16)
                values.append(address)
        if torch.is_grad_enabled():
            traits += [tensor is not None and tensor.requires_grad for tensor in tensors]
        key = tuple(traits)
        tape = self.get(key)
        if tape is None:
            if key in self:
                return call()
            if len(self) >= MOST_TAPES:
                self.clear()
            result, self[key] = Recorder(tensors, unseen).record(call)
            return result
        for one, other in tape.aliased_inputs:
            if values[one] is not values[other]:
                return call()
        return tape.play(values)


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `function(settings, *tensors)`. See `Tapes.run`."""
    tapes = Tapes()

    @functools.wraps(function)
    def call(settings: Hashable, *tensors: Any) -> Any:
        return tapes.run(lambda: function(settings, *tensors), settings, tensors)

    return call


def called_in_training(op: Callable[..., Any]) -> Callable[..., Any]:
    """`called_at_each_replay` in grad mode, where `op` may make an autograd node."""
    called = called_at_each_replay(op)
    return lambda *args, **kwargs: (called if torch.is_grad_enabled() else op)(*args, **kwargs)
