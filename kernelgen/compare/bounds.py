"""Catching an interpreted kernel that loads or stores outside the tensors it was given."""

import gc
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch


class OutOfBounds(IndexError):
    """On a GPU such an access reads garbage or overwrites another tensor, with no error."""

    likely_cause = "a mask is missing or too wide, or an offset is wrong."


class Bounds:
    """The memory that one launch may touch.

    That is the storage of its tensor arguments, and of any tensor whose address is in one of them.
    A descriptor may also span two tensors, with the second's address as its last outer step.
    """

    def __init__(self, arguments: Iterable[Any]) -> None:
        items = _leaves(tuple(arguments))
        bases = [getattr(item, "base", item) for item in items]  # a descriptor wraps its tensor
        tensors = [base for base in bases if isinstance(base, torch.Tensor)]
        self._extents = [_extent(tensor) for tensor in tensors]
        self._tables = [t for t in tensors if t.dtype in (torch.int64, torch.uint64)]
        self._last_steps = {_last_step(item) for item in items if hasattr(item, "block_shape")}

    def check(self, access: str, addresses: np.ndarray) -> None:
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(start <= low and high < end for start, end in self._extents):
            return
        for start, end in self._extents:
            addresses = addresses[(addresses < start) | (addresses >= end)]
        if addresses.size and (self._tables or self._last_steps):
            # The search is slow, and most 64-bit tensors are indices, so it waits for a miss.
            self._extents += _pointed_to(self._tables, self._last_steps)
            self._tables, self._last_steps = [], set()
            self.check(access, addresses)
        elif addresses.size:
            raise OutOfBounds(f"{access} reaches {addresses.size} elements outside its tensor")


def _leaves(argument: Any) -> list[Any]:
    is_nested = isinstance(argument, tuple)
    return [leaf for item in argument for leaf in _leaves(item)] if is_nested else [argument]


def _last_step(descriptor: Any) -> int:
    offset = (descriptor.shape[0] - 1) * descriptor.strides[0]
    return descriptor.base.data_ptr() + offset * descriptor.base.element_size()


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _pointed_to(tables: list[torch.Tensor], starts: set[int]) -> set[tuple[int, int]]:
    """The storage of each live tensor that `tables` point into, or that begins at a start."""
    live = set()
    for thing in gc.get_objects():
        if type(thing) in (torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):  # a sparse or a traced tensor has no storage
                live.add((thing.data_ptr(), *_extent(thing)))
    values = [table.view(torch.int64).cpu().numpy() for table in tables]
    return {
        (start, end)
        for first, start, end in live
        if first in starts or any(((start <= v) & (v < end)).any() for v in values)
    }
