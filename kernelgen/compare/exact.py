"""Running stock code in float64, for the exact result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

# PyTorch's gradients of these subtract from 1, which loses all digits where they saturate.
_SIGMOIDS = (torch.sigmoid, torch.Tensor.sigmoid)
_SOFTMAXES = (torch.softmax, torch.Tensor.softmax, nn.functional.softmax)


@contextmanager
def in_float64() -> Iterator[None]:
    """Undo the casts to float32 inside stock modules, which `.double()` alone leaves in."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Widen():
            yield
    finally:
        torch.set_default_dtype(before)


class _Widen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Random numbers are drawn in float32, so that one seed gives both runs the same ones.
        if func is nn.functional.dropout:
            return args[0] * func(
                torch.ones_like(args[0], dtype=torch.float32), *args[1:], **kwargs
            )
        if func is torch.rand:
            return func(*args, **kwargs | {"dtype": torch.float32}).double()
        func = torch.Tensor.double if func is torch.Tensor.float else func
        result = func(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})
        if func in _SIGMOIDS and args and result.requires_grad:
            return nn.functional.logsigmoid(args[0]).exp()
        if func in _SOFTMAXES and args and result.requires_grad and result.numel():
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return result if dim is None else _softmax(args[0].to(result.dtype), dim)
        return result


def _softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """The top entry's gradient is minus the sum of the others, so it never cancels to zero."""
    top, index = x.max(dim, keepdim=True)
    return (x - top).scatter(dim, index, 0.0).softmax(dim)


def _wide(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
