"""Running an example's own functions at other sizes, and on another device.

The sizes are changed where tensors are made. So what the example then does to them still holds:
probabilities sum to one, a mask is triangular, and class indices stay below the number of classes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..nested import map_tensors, tensors_in

# These take a shape, in one argument or in several.
_SPREAD = {torch.rand, torch.randn, torch.zeros, torch.ones, torch.empty}
_SPREAD_METHODS = {Tensor.view, Tensor.reshape, Tensor.expand, Tensor.new_zeros, Tensor.new_ones}
# These take a shape in one argument, beside numbers that are no sizes.
_SHAPED = {torch.full, torch.randint, torch.normal, torch.reshape, Tensor.new_full}
_COUNTED = {torch.arange, torch.randperm, torch.eye, torch.linspace}
_FACTORIES = {*_SPREAD, *_COUNTED, torch.full, torch.randint}


@dataclass(frozen=True)
class Sizes:
    """What each size of the example becomes. Equal sizes stay equal, since they may be tied."""

    table: Mapping[int, int] = field(default_factory=dict)
    # The first input's first size, where that is free of the others: as it is, and as it becomes.
    rows: tuple[int, int] | None = None

    def of(self, size: Any, is_first: bool = False) -> Any:
        if type(size) is not int:
            return size
        if is_first and self.rows and size == self.rows[0]:
            return self.rows[1]
        return self.table.get(size, size)

    def shape(self, sizes: Any) -> Any:
        if type(sizes) not in (tuple, list):  # a `torch.Size` is that of a tensor made already
            return sizes
        return type(sizes)(self.of(size, index == 0) for index, size in enumerate(sizes))

    def settings(self, value: Any) -> Any:
        """For arguments that aren't tensors."""
        if type(value) in (tuple, list):
            return type(value)(map(self.settings, value))
        if type(value) is dict:
            return {key: self.settings(item) for key, item in value.items()}
        return self.of(value)

    def changed(self, table: Mapping[int, int]) -> "Sizes":
        merged = {**self.table, **table}
        return replace(self, table={old: new for old, new in merged.items() if old != new})

    def with_rows(self, rows: int) -> "Sizes":
        return replace(self, rows=self.rows and (self.rows[0], rows))


class Making(TorchFunctionMode):
    """Tensors get these sizes and this device, whichever device the example names.

    With `real_up_to`, the smaller ones stay on the CPU, for code that reads their values.
    """

    def __init__(self, sizes: Sizes, device: torch.device, real_up_to: int = -1) -> None:
        super().__init__()
        self.sizes, self.device, self.real_up_to = sizes, device, real_up_to

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._resized(func, args, dict(kwargs or {}))
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0]
        if func is Tensor.to:
            args = [args[0].device if isinstance(a, str | torch.device) else a for a in args]
        if func is torch.empty:  # what the example leaves unset must still be a number
            func = torch.zeros
        if func in _FACTORIES or "device" in kwargs:
            kwargs["device"] = self._device_for(func, args, kwargs)
        if self.device.type != "cpu":
            kwargs.pop("generator", None)
        is_lookup = getattr(func, "__name__", "") in ("__get__", "__set__")
        if not is_lookup and any(
            self._belongs_on_device(tensor) for tensor in tensors_in((args, kwargs))
        ):
            args, kwargs = map_tensors(self._moved, (args, kwargs))
        return func(*args, **kwargs)

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device) if tensor.is_cpu else tensor

    def _belongs_on_device(self, tensor: Tensor) -> bool:
        # `torch.Tensor(n, m)` is made without our knowing, and takes no memory until it is filled.
        return not tensor.is_cpu or (self.device.type == "meta" and tensor.numel() > 2**20)

    def _device_for(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.real_up_to < 0:
            return self.device
        described = func(*args, **{**kwargs, "device": "meta"})
        return "cpu" if math.prod(described.shape) <= self.real_up_to else self.device

    def _resized(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        sizes = self.sizes
        if func in _SPREAD or func in _SPREAD_METHODS or func in _SHAPED:
            kwargs |= {name: sizes.shape(kwargs[name]) for name in {"size", "shape"} & {*kwargs}}
            args = tuple(map(sizes.shape, args))
        if func in _SPREAD or func in _COUNTED:
            args = sizes.shape(tuple(args))
        elif func in _SPREAD_METHODS:
            args = args[0], *sizes.shape(args[1:])
        elif func is torch.randint:  # an index must fit whichever of the sizes it is for
            args = [min(sizes.of(a), sizes.of(a, True)) if type(a) is int else a for a in args]
            if high := kwargs.get("high"):
                kwargs["high"] = min(sizes.of(high), sizes.of(high, True))
        elif func is torch.nn.functional.one_hot:
            args, kwargs = sizes.settings((tuple(args), kwargs))
        return args, kwargs


def cropped(tensor: Tensor, sizes: Sizes) -> Tensor:
    """For a tensor that `Making` didn't see made, such as one from NumPy."""
    made = {*sizes.table.values(), *(sizes.rows or ())[1:]}
    shape = [n if n in made else sizes.of(n, not i) for i, n in enumerate(tensor.shape)]
    return tensor if shape == [*tensor.shape] else tensor[tuple(map(slice, shape))].clone()
