"""A quick proof that an op's Triton code reproduces its own reference, on its `example()`."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from kernels import get_local_kernel
from torch import nn

from ..compat.triton_scope import interpreting
from ..core.errors import KernelgenError, one_line
from ..loading.package import Package
from ..model.nested import tensors_in
from ..plan.probing import seeded
from .exact import in_float64
from .interpreter import Interpreter
from .outcomes import Failed, StockFailed
from .tensors import Tensors, normal
from .tolerance import Reference, jittered, judge, require_usable


def fault_in_op(build: Callable[[], Package], op: str) -> str | None:
    """What goes wrong under the interpreter, as a sentence, or None if all is right."""
    with interpreting(), Interpreter().installed(), warnings.catch_warnings(), seeded():
        warnings.filterwarnings("error", "Running PyTorch code")
        try:
            module = import_module(f"{get_local_kernel(build().root).__name__}.{op}")
            compare_op(
                getattr(module, op), getattr(module.reference, op), module.reference.example()
            )
        except (Failed, StockFailed) as failure:
            return failure.args[0]
        except KernelgenError:
            raise
        except Exception as error:  # the author's code
            return f"{one_line(error)}."
    return None


def compare_op(op: Any, reference: Any, example: Mapping[str, Any]) -> None:
    """Raises `Failed` unless the values and the gradients agree in float32."""
    bound = inspect.signature(reference).bind(**example)
    bound.apply_defaults()
    example = bound.arguments

    def draw(number: int) -> Reference:
        stock = _results(reference, example, torch.float32, number)
        with in_float64():
            exact = _results(reference, example, torch.float64, number)
        return require_usable(Reference(stock, exact))

    judge(_results(op, example, torch.float32, 0), draw)


def _results(function: Any, example: Mapping[str, Any], dtype: torch.dtype, draw: int) -> Tensors:
    arguments, learnt = {}, {}
    for index, (name, value) in enumerate(example.items()):
        arguments[name] = value
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            moved = jittered(value.detach(), draw * 100 + index) if draw else value.detach()
            arguments[name] = moved.to(dtype)
            if not isinstance(value, nn.Buffer):
                learnt[f"gradient of {name}"] = arguments[name].requires_grad_()
    with torch.enable_grad():
        outputs = tensors_in(function(*arguments.values()))
        loss = sum((y * normal(y.shape, 0, y.device).to(y.dtype)).sum() for y in outputs)
    found = {f"result {index}": y.detach() for index, y in enumerate(outputs, 1)}
    if not torch.as_tensor(loss).requires_grad:
        return found
    gradients = torch.autograd.grad(loss, list(learnt.values()), materialize_grads=True)
    return found | dict(zip(learnt, gradients, strict=True))
