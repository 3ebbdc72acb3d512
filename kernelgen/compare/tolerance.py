"""The rule for "the same result".

A result may be twice as far from the exact one as the stock result is, plus a floor of a few ulps.
A gradient may also be as far as the rounding of its terms takes it: see `terms.py`.
The tests/accuracy.py of a generated project applies the first of these bounds.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from .outcomes import Failed, StockFailed
from .tensors import Tensors, distance, dtype_name, largest, normal
from .terms import floors_of_terms

# In ulps of the largest exact value. The order of a sum shows in float32, and 16 bits hide it.
FLOOR_ULPS = {torch.float32: 4, torch.float16: 2, torch.bfloat16: 2}
# The stock error of one small tensor can be near zero by luck, so a result that looks wrong is
# judged again by the worst stock error over this many slightly perturbed copies of the problem.
DRAWS = 16
# Outer limits on a whole model's difference from the stock model, which apply even where there is
# no exact result. In bfloat16, stock is itself a percent or two from float32 after 32 layers.
FLOAT32_MODEL_LIMIT = 1e-3  # of the largest value
BFLOAT16_MODEL_LIMIT = 0.1  # as `rms_error`


@dataclass(frozen=True)
class Reference:
    stock: Tensors  # in the dtype under test
    exact: Tensors  # from the same numbers, in a wider dtype


class Mismatch(Failed):
    def __init__(self, name: str, got: torch.Tensor, exact: torch.Tensor, bound: float) -> None:
        error = distance(got, exact)
        how = f"is off by {error:.2g}" if math.isfinite(error) else "holds NaN or infinity"
        super().__init__(f"The {name} {how}; the bound is {bound:.2g}.")
        self.name, self.got, self.exact, self.bound = name, got.double(), exact, bound


def judge(got: Tensors, draw: Callable[[int], Reference], first: Reference | None = None) -> float:
    """The worst error as a share of its bound. `draw(n)` is the reference, jittered if n > 0."""
    first = first or draw(0)
    _require_same_form(got, first.stock)
    errors = {name: _error(got[name], exact) for name, exact in first.exact.items()}
    bounds = _bounds(first)
    for number in range(1, DRAWS):
        if all(errors[n] <= bounds[n] for n in errors) or math.inf in errors.values():
            break
        try:
            bounds |= {n: max(bounds[n], b) for n, b in _bounds(draw(number)).items()}
        except StockFailed:
            continue
    over = [name for name in errors if errors[name] > bounds[name]]
    if over and all(is_gradient(name) and errors[name] < math.inf for name in over):
        with suppress(StockFailed):
            floors = floors_of_terms(lambda: draw(0).exact, first.exact, got[over[0]].dtype)
            bounds |= {name: max(bounds[name], floors[name]) for name in over}
    for name, error in errors.items():
        if error > bounds[name]:
            raise Mismatch(name, got[name], first.exact[name], bounds[name])
    return max((errors[name] / bounds[name] for name in errors if errors[name]), default=0.0)


def is_gradient(name: str) -> bool:
    return name.startswith("gradient")


def bound(stock: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype | None = None) -> float:
    """How far any element may be from `exact`. `dtype` is the precision that `stock` ran in."""
    floor, dtype = 0.0, dtype or stock.dtype
    if dtype in FLOOR_ULPS:
        info = torch.finfo(dtype)
        floor = FLOOR_ULPS[dtype] * info.eps * max(largest(exact), info.tiny)
    return 2 * distance(stock, exact) + floor


def rms_bound(stock: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype) -> float:
    """The same bound for `rms_error`. An average varies less, so its floor is half an ulp."""
    return 2 * rms_error(stock, exact) + torch.finfo(dtype).eps / 2


def require_near(got: Tensors, stock: Tensors) -> None:
    """Apply the outer limit to the results of a model in float32."""
    _require_same_form(got, stock)
    for name, wanted in stock.items():
        if distance(got[name], wanted) > (limit := FLOAT32_MODEL_LIMIT * largest(wanted)):
            raise Mismatch(name, got[name], wanted, limit)


def rms_error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """The root mean square of the error, relative to that of `exact`."""
    exact = exact.float()
    return float((got.float() - exact).norm() / exact.norm().clamp_min(1e-30))


def require_usable(reference: Reference) -> Reference:
    # A model that predicts a length, as speech synthesis does, may round it the other way.
    if any(tensor.shape != reference.exact[name].shape for name, tensor in reference.stock.items()):
        raise StockFailed("The shape of the stock result depends on rounding.")
    if not all(t.isfinite().all() for t in (*reference.stock.values(), *reference.exact.values())):
        raise StockFailed("The stock result isn't finite.")
    return reference


def _error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """An exact value past the dtype's range rounds to infinity, so that infinity is right."""
    if (error := distance(got, exact)) < math.inf:
        return error
    overflows = got.isinf() & (got == exact.to(got.dtype))
    return distance(got[~overflows], exact[~overflows])


def _bounds(reference: Reference) -> dict[str, float]:
    return {name: bound(stock, reference.exact[name]) for name, stock in reference.stock.items()}


def _require_same_form(got: Tensors, wanted: Tensors) -> None:
    for name, stock in wanted.items():
        if name not in got:
            raise Failed(f"There is no {name}.")
        if _form(got[name]) != _form(stock):
            raise Failed(f"The {name} is {_form(got[name])}, and the stock one is {_form(stock)}.")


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
