"""Logits that aren't computed yet, for the model's own code to carry from its head to its loss.

They take note of a bias, a scale, a soft cap, a cast, a slice of the tokens and a flattening, and
`cross_entropy` then runs the fused op. Any other use computes them, so a model that does something
else is still right.
"""

import math
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from .._support.runtime import fall_back
from . import matmul_dtype


class LogitsUnavailable(RuntimeError):
    def __init__(self, reason: str) -> None:
        switch = "To have the model compute them, set `model.fused_loss.enabled = False`."
        super().__init__(f"The fused loss computed no logits, and {reason}. {switch}")


class Head(NamedTuple):
    """One call of the head."""

    hidden: Tensor
    weight: Tensor
    bias: Optional[Tensor]
    dtype: torch.dtype  # of its matmul
    with_grad: bool
    loss: Callable[..., Tensor]  # takes what `linear_cross_entropy` takes


class HeadInput:
    """Given to the head in place of `hidden`, so that its `F.linear` returns `Deferred` logits."""

    def __init__(self, hidden: Tensor, loss: Callable[..., Tensor]) -> None:
        self.hidden = hidden
        self.loss = loss

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self, weight, bias = args
        dtype = matmul_dtype(self.hidden, weight, bias)
        if dtype is None:
            return func(self.hidden, weight, bias)
        head = Head(self.hidden, weight, bias, dtype, torch.is_grad_enabled(), self.loss)
        return Deferred(head, (*self.hidden.shape[:-1], weight.shape[0]), dtype)


class Deferred:
    """It is a plain object, and no subclass of Tensor, so that torch.compile can trace it."""

    def __init__(
        self,
        head: Head,
        shape: Sequence[int],
        dtype: torch.dtype,
        steps: tuple = (),
        readable: bool = True,
    ) -> None:
        self.head = head
        self.shape = torch.Size(shape)
        self.dtype = dtype
        self.device = head.hidden.device
        self.steps = steps  # each is a Tensor method's name, then its arguments
        self.computed: Optional[Tensor] = None
        self.readable = readable  # false once they have left a compiled model

    def compute(self) -> Tensor:
        hidden, weight, bias, dtype, with_grad, _ = self.head
        with torch.set_grad_enabled(with_grad), torch.autocast(self.device.type, enabled=False):
            x = F.linear(*[t.to(dtype) for t in (hidden, weight, bias) if t is not None])
            for name, *arguments in self.steps:
                x = getattr(x, name)(*arguments)
        return x

    def values(self) -> Tensor:
        # An autograd.Function runs without gradients, and can't pass any back to a non-tensor.
        if not self.readable or (self.head.with_grad and not torch.is_grad_enabled()):
            raise LogitsUnavailable("can't for a compiled model or an autograd function")
        if self.computed is None:
            fall_back("the model does something with its logits that the fused loss doesn't")
            self.computed = self.compute()
        return self.computed

    def then(self, *step: Any, shape: Any = None, dtype: Any = None) -> Any:
        if self.computed is not None:
            return getattr(self.computed, step[0])(*step[1:])
        steps = (*self.steps, step)
        return Deferred(self.head, shape or self.shape, dtype or self.dtype, steps, self.readable)

    def scale_and_cap(self) -> tuple[float, Optional[float]]:
        """The steps as `x -> scale * x`, followed by `x -> cap * tanh(x / cap)`."""
        inner, factor = None, 1.0
        for name, *arguments in self.steps:
            if name == "tanh":
                inner, factor = factor, 1.0
            elif name in ("mul", "div"):
                factor = factor * arguments[0] if name == "mul" else factor / arguments[0]
        return (factor, None) if inner is None else (inner * factor, factor)

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        ignore_index = options.get("ignore_index", -100)
        reduction = options.get("reduction", "mean")
        unsupported = (
            self.computed is not None
            or len(self.shape) != 2
            or target.shape != self.shape[:1]
            or reduction not in ("mean", "sum")
            or options.get("label_smoothing")
            or any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
        )
        if unsupported:
            return F.cross_entropy(self.values(), target, **options)
        hidden, weight, bias, _, _, loss = self.head
        rows = hidden.reshape(-1, hidden.shape[-1])
        total = loss(rows, weight, bias, target, ignore_index, *self.scale_and_cap())
        if reduction == "mean":
            total = total / (target != ignore_index).sum()
        return total if torch.is_autocast_enabled(self.device.type) else total.to(self.dtype)

    def size(self, dim: Optional[int] = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> Any:
        return self

    def float(self) -> Any:
        return self.then("float", dtype=torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.device == self.device and like.dtype in (self.dtype, torch.float32):
            return self.then("to", like.dtype, dtype=like.dtype)
        return self.values().to(*args, **kwargs)

    def view(self, *shape: Any) -> Any:
        if shape != (-1, self.shape[-1]):
            return self.values().view(*shape)
        return self.then("view", *shape, shape=(math.prod(self.shape[:-1]), self.shape[-1]))

    def reshape(self, *shape: Any) -> Any:
        is_flat = shape == (-1, self.shape[-1]) and self.computed is None
        return self.view(*shape) if is_flat else self.values().reshape(*shape)

    def __getitem__(self, index: Any) -> Any:
        """`logits[..., :-1, :]` are those of `hidden[..., :-1, :]`."""
        hidden = self.head.hidden
        is_as_made = self.computed is None and self.shape[:-1] == hidden.shape[:-1]
        if not (is_as_made and _slices_only_tokens(index, hidden.ndim)):
            return self.values()[_values(index)]
        head = self.head._replace(hidden=hidden[index])
        shape = (*head.hidden.shape[:-1], self.shape[-1])
        return Deferred(head, shape, self.dtype, self.steps, self.readable)

    def tanh(self) -> Any:
        return self.values().tanh() if ("tanh",) in self.steps else self.then("tanh")

    def __mul__(self, other: Any) -> Any:
        return self.then("mul", other) if _is_factor(other) else self.values() * other

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self.then("div", other) if _is_factor(other) else self.values() / other

    def __add__(self, other: Any) -> Any:
        _, weight, bias, *_ = self.head
        row = self.shape[-1:]
        is_bias = isinstance(other, Tensor) and other.shape in (row, (1, *row))
        if self.steps or self.computed is not None or not is_bias or other.dtype != weight.dtype:
            return self.values() + other
        head = self.head._replace(bias=other.view(-1) if bias is None else bias + other.view(-1))
        dtype = torch.promote_types(self.dtype, other.dtype)
        return Deferred(head, self.shape, dtype, (("to", dtype),), self.readable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.values(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy and len(args) == 2 and isinstance(args[1], Tensor):
            return args[0].cross_entropy(args[1], **kwargs)
        if func is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        return func(*_values(args), **{name: _values(value) for name, value in kwargs.items()})


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and value > 0


def _slices_only_tokens(index: Any, ndim: int) -> bool:
    parts = index if type(index) is tuple else (index,)
    if not all(part is Ellipsis or type(part) is slice for part in parts):
        return False
    if len(parts) < ndim and not any(part is Ellipsis for part in parts):
        return True
    last = parts[-1]
    return last is not Ellipsis and last.start is None and last.stop is None and last.step is None


def _values(thing: Any) -> Any:
    if type(thing) in (tuple, list):
        return type(thing)(_values(item) for item in thing)
    return thing.values() if isinstance(thing, Deferred) else thing


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.values(), name)(*_values(args))


# Python looks for an operator on the class, and never asks `__getattr__`.
_OPERATORS = "setitem len radd sub rsub rtruediv neg pow lt le gt ge eq ne matmul"
for _name in _OPERATORS.split():
    setattr(Deferred, f"__{_name}__", _on_values(f"__{_name}__"))
