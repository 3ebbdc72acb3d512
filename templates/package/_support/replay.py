"""Doing again what a function did to tensors, without the Python code that decided it.

Where the host is the limit, most of its time goes to choosing kernels and checking their arguments.
Those choices are the same at every step, so they are made once, and recorded on a tape.
"""

import functools
from collections.abc import Hashable
from typing import Any, Callable, Optional

import torch

from .recorder import Recorder
from .runtime import is_dispatch_observed, recording
from .tape import Tape

MOST_TAPES = 256  # of one function. Each new sequence length takes one.


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `function(settings, *tensors)`, whose tensors are plain, or None.

    What it does must follow from `settings` and from the tensors' shapes, strides, dtypes, devices
    and need of gradients. If it reads a tensor's values or its address, or uses a tensor that it
    wasn't given, it is called every time.
    """
    tapes: dict[tuple, Optional[Tape]] = {}  # None where it has to be called

    @functools.wraps(function)
    def call(settings: Hashable, *tensors: Any) -> Any:
        # A caller's tape takes these steps. Under a dispatch mode, a replay allocates differently.
        if recording.recorder is not None or is_dispatch_observed():
            return function(settings, *tensors)
        traits: list[Any] = [settings, tensors[0].is_cuda and torch.cuda.current_device()]
        values = [*tensors]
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
        tape = tapes.get(key)
        if tape is not None:
            for one, other in tape.aliased_inputs:
                if values[one] is not values[other]:  # a tape without this alias will serve both
                    break
            else:
                return tape.play(values)
        elif key in tapes:
            return function(settings, *tensors)
        if len(tapes) >= MOST_TAPES:
            tapes.clear()
        result, tapes[key] = Recorder(tensors).record(lambda: function(settings, *tensors))
        return result

    return call
