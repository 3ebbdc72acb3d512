"""The likely cause of a wrong result: from where it is wrong, or from a mistake that gives it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import torch
from torch import nn
from transformers.activations import ACT2FN

from ...compare.tensors import Tensors, distance, largest
from ...compare.tolerance import Mismatch, is_gradient

Runner = Callable[[nn.Module], Tensors]
Mistake = tuple[str, Callable[[nn.Module], object]]

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "sigmoid")
_NEAR_MISS = 1.9


def diagnose(mismatch: Mismatch, stock: nn.Module, run: Runner) -> str:
    """The likely cause, or "" when nothing fits. `run` gives a module's results for the case."""
    if is_gradient(mismatch.name) and not mismatch.got.any():
        return "backward returns None or zeros for it."
    return _by_mistake(mismatch, stock, run) or _by_pattern(mismatch)


def _by_pattern(mismatch: Mismatch) -> str:
    got, exact, bound = mismatch.got, mismatch.exact, mismatch.bound
    wrong = ~((got - exact).abs() <= bound).reshape(-1, got.shape[-1] if got.ndim else 1)
    for axis, noun, cause in [
        (0, "columns", "a mask, or a block that is narrower than the row"),
        (1, "rows", "the grid, a mask or the row stride"),
    ]:
        lines = wrong.all(axis)
        first = int(lines.int().argmax())
        if first and lines[first:].all() and not wrong.any(axis)[:first].any():
            return f"only {noun} from {first} on are wrong: look at {cause}."
    factor = float((got * exact).sum() / exact.square().sum())
    # A factor has to explain most of the error, and values under the bound would fit any.
    fits = distance(got, exact * factor) <= min(2 * bound, _error(mismatch) / 2)
    if got.numel() > 8 and abs(factor - 1) > 1e-3 and fits and largest(exact) > bound:
        return f"every value is {factor:.4g} times too large: look at a divisor, a count or a sign."
    if _error(mismatch) < _NEAR_MISS * bound:
        return "unlucky rounding, this near the bound. A fault fails with another --seed too."
    return ""


def _by_mistake(mismatch: Mismatch, stock: nn.Module, run: Runner) -> str:
    if not mismatch.name.startswith("output") or not mismatch.got.isfinite().all():
        return ""
    for cause, make in _mistakes(stock):
        mistaken = copy.deepcopy(stock)
        with torch.no_grad():
            make(mistaken)
        try:
            result = run(mistaken)[mismatch.name]
        except Exception:  # not every mistake can be made in every module
            continue
        if distance(result, mismatch.got) <= min(4 * mismatch.bound, _error(mismatch) / 8):
            return cause
    return ""


def _error(mismatch: Mismatch) -> float:
    return distance(mismatch.got, mismatch.exact)


def _mistakes(stock: nn.Module) -> Iterator[Mistake]:
    """Common slips, each as an edit that makes the stock module compute what the slip would."""
    parameters = dict(stock.named_parameters())
    weighted = [n.removesuffix(".weight") for n in parameters if n.endswith(".weight")]
    for a, b in combinations(weighted[:8], 2):
        if parameters[f"{a}.weight"].shape == parameters[f"{b}.weight"].shape:
            names = " and ".join(path.rpartition(".")[2] for path in (a, b))
            yield f"{names} look swapped.", partial(_swap, a, b)
    for name, parameter in list(parameters.items())[:16]:
        for cause, change in _slips(name, parameter):
            yield cause, partial(_change, name, change)
    activations = tuple({type(ACT2FN[name]) for name in _ACTIVATIONS})
    for path, module in stock.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and "eps" in name:
                for other in (0.0, 1e-5, 1e-6, 1e-8, 1e-12):
                    cause = f"{name} looks like {other:g}, and the model's is {value:g}."
                    yield cause, partial(_set, path, name, other)
        if path and isinstance(module, activations):
            parent, _, name = path.rpartition(".")
            for kind in _ACTIVATIONS:
                cause = f"the activation looks like {kind}, not {type(module).__name__}."
                yield cause, partial(_set, parent, name, ACT2FN[kind])


def _slips(name: str, weight: torch.Tensor) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    if weight.ndim == 1:
        yield f"it scales by 1 + {name}, and the model by {name} alone.", lambda w: w + 1
        yield f"it scales by {name} alone, and the model by 1 + {name}.", lambda w: w - 1
        yield f"{name} is never applied.", torch.ones_like
        yield f"{name} is never applied.", torch.zeros_like
    elif weight.ndim == 2:
        yield f"the halves of {name} look swapped.", lambda w: w.roll(len(w) // 2, 0)
        if weight.shape[0] == weight.shape[1]:
            yield f"{name} looks transposed.", lambda w: w.T.clone()


def _swap(a: str, b: str, module: nn.Module) -> None:
    first, second = module.get_submodule(a), module.get_submodule(b)
    module.set_submodule(a, second)
    module.set_submodule(b, first)


def _change(name: str, change: Callable[..., torch.Tensor], module: nn.Module) -> None:
    parameter = module.get_parameter(name)
    parameter.copy_(change(parameter))


def _set(path: str, name: str, value: object, module: nn.Module) -> None:
    setattr(module.get_submodule(path), name, value)
