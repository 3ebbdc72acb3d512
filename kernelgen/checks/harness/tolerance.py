"""The rule for "right": no further from float64 than twice the stock result, plus a few ulps."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .tensors import Tensors, dtype_name, normal
from .verdict import Failed, StockFailed

# Of the largest exact value. Sums in float32 depend on their order; 16-bit results hide that.
FLOOR_ULPS = {torch.float32: 8, torch.float16: 2, torch.bfloat16: 2}
# The stock error of one small tensor can be near zero by luck, so a result that looks wrong is
# held against the worst of this many roundings of the same problem.
DRAWS = 16


@dataclass(frozen=True)
class Reference:
    stock: Tensors  # in the dtype under test
    exact: Tensors  # from the same numbers, in float64


class Mismatch(Failed):
    def __init__(self, name: str, got: torch.Tensor, exact: torch.Tensor, bound: float) -> None:
        error = distance(got, exact)
        how = f"is off by {error:.2g}" if math.isfinite(error) else "holds NaN or infinity"
        super().__init__(f"The {name} {how}; the bound is {bound:.2g}.")
        self.name, self.got, self.exact, self.bound = name, got.double(), exact, bound


def judge(got: Tensors, draw: Callable[[int], Reference], first: Reference | None = None) -> float:
    """The worst error as a share of its bound. `draw(n)` is the reference, jittered if n > 0."""
    first = first or draw(0)
    for name, stock in first.stock.items():
        if name not in got:
            raise Failed(f"There is no {name}.")
        if _form(got[name]) != _form(stock):
            raise Failed(f"The {name} is {_form(got[name])}, and the stock one is {_form(stock)}.")
    errors = {name: distance(got[name], exact) for name, exact in first.exact.items()}
    bounds = _bounds(first)
    for number in range(1, DRAWS):
        if all(errors[n] <= bounds[n] for n in errors) or math.inf in errors.values():
            break
        try:
            bounds |= {n: max(bounds[n], b) for n, b in _bounds(draw(number)).items()}
        except StockFailed:
            continue
    for name, error in errors.items():
        if error > bounds[name]:
            raise Mismatch(name, got[name], first.exact[name], bounds[name])
    return max((errors[name] / bounds[name] for name in errors if errors[name]), default=0.0)


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    gap = (a.double() - b.double()).abs().max().item() if a.numel() else 0.0
    return math.inf if math.isnan(gap) else gap


def require_finite(reference: Reference) -> Reference:
    if not all(t.isfinite().all() for t in (*reference.stock.values(), *reference.exact.values())):
        raise StockFailed("The stock result isn't finite.")
    return reference


def largest(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max().item()) if tensor.numel() else 0.0


def _bounds(reference: Reference) -> dict[str, float]:
    bounds = {}
    for name, stock in reference.stock.items():
        exact = reference.exact[name]
        bounds[name] = 2 * distance(stock, exact)
        if stock.dtype in FLOOR_ULPS:
            info = torch.finfo(stock.dtype)
            bounds[name] += FLOOR_ULPS[stock.dtype] * info.eps * max(largest(exact), info.tiny)
    return bounds


def _form(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"


def jittered(tensor: torch.Tensor, seed: int) -> torch.Tensor:
    """`tensor`, moved by an ulp or two: the same problem, rounded differently."""
    noise = normal(tensor.shape, seed, tensor.device) * torch.finfo(tensor.dtype).eps
    moved = (tensor.detach().double() * (1 + noise.double())).to(tensor.dtype)
    return moved.requires_grad_(tensor.requires_grad)


@torch.no_grad()
def jittered_copy(module: nn.Module, draw: int) -> nn.Module:
    module = copy.deepcopy(module)
    for index, parameter in enumerate(module.parameters() if draw else ()):
        if parameter.is_floating_point():
            parameter.copy_(jittered(parameter, draw * 1000 + index))
    return module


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
        # What is random is drawn in float32, so that one seed gives both runs the same numbers.
        if func is nn.functional.dropout:
            return args[0] * func(
                torch.ones_like(args[0], dtype=torch.float32), *args[1:], **kwargs
            )
        if func is torch.rand:
            return func(*args, **kwargs | {"dtype": torch.float32}).double()
        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(_wide, args), **{key: _wide(value) for key, value in kwargs.items()})


def _wide(argument: Any) -> Any:
    return torch.float64 if argument is torch.float32 else argument
