"""Triton's interpreter, extended to record launches and to check memory accesses."""

from collections.abc import Callable, Iterator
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
    module: str
    name: str
    args: tuple[Any, ...]  # with each tensor replaced by an empty one of its dtype
    kwargs: dict[str, Any]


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

    def _launch(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        empty = _emptied(args), {name: _emptied(value) for name, value in kwargs.items()}
        self.launches.append(RecordedLaunch(function.__module__, function.__name__, *empty))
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
    return tuple(map(_emptied, argument)) if type(argument) is tuple else argument
