"""Triton's interpreter, extended to record launches and to check memory accesses."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from ..compat import triton
from ..core.errors import root_cause
from .bounds import Bounds
from .outcomes import Skipped


@dataclass(frozen=True)
class RecordedLaunch:
    functions: tuple[tuple[str, str], ...]  # module and name: the kernel's, then its arguments'
    args: tuple[Any, ...]  # with each tensor replaced by an empty one of its dtype
    kwargs: dict[str, Any]
    programs: int

    @property
    def name(self) -> str:
        return self.functions[0][1]


class Interpreter:
    """A launch that needs something that the interpreter lacks raises `Skipped`."""

    def __init__(self) -> None:
        self.launches: list[RecordedLaunch] = []
        self._dry = False

    @contextmanager
    def dry(self) -> Iterator[list[RecordedLaunch]]:
        """Record the block's launches in a list of their own, and run none of them."""
        with patch.multiple(self, launches=[], _dry=True):
            yield self.launches

    @contextmanager
    def installed(self) -> Iterator[None]:
        triton.speed_up_interpreter()
        with triton.emulating_gpu(), triton.intercepting_launches(self._launch):
            yield

    def _launch(self, function: Any, args: Any, kwargs: Any, run: Any) -> Any:
        empty = _emptied(args), {name: _emptied(value) for name, value in kwargs.items()}
        given = filter(None, map(triton.kernel_name, (*args, *kwargs.values())))
        functions = (function.__module__, function.__name__), *given
        if callable(grid := run.keywords["grid"]):
            bound = inspect.signature(function).bind_partial(*args)
            bound.apply_defaults()
            grid = grid(bound.arguments | kwargs)
        self.launches.append(RecordedLaunch(functions, *empty, math.prod(grid)))
        if self._dry:
            return None
        try:
            with triton.watching_memory(Bounds([*args, *kwargs.values()]).check):
                return run()
        except Exception as error:
            if isinstance(cause := root_cause(error), NotImplementedError):
                raise Skipped(f"It needs a GPU: the interpreter says {cause}.") from None
            raise


def _emptied(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return torch.empty(0, dtype=argument.dtype)
    if hasattr(argument, "block_shape"):  # a descriptor, which holds a tensor
        return type(argument)
    return tuple(map(_emptied, argument)) if type(argument) is tuple else argument
