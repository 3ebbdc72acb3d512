"""What the checks of adapters, offloading and sharding have in common."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ...model import main_output
from .models import gradients
from .pairs import without_cache
from .subject import Subject
from .tensors import Tensors, normal, same_bits
from .verdict import by_stock, fail_on, some
from .whole import OUTPUT

GRADIENT = "gradient of "


def with_gradients(model: Any, inputs: Tensors, precision: AbstractContextManager[None]) -> Tensors:
    """The output, and the gradient of every parameter that asks for one."""
    with torch.enable_grad(), precision:
        output = main_output(model(**inputs, **without_cache(model)))
    output.backward(normal(output.shape, 0, output.device).to(output.dtype))
    return named(output.detach(), gradients(model))


def named(output: torch.Tensor, by_parameter: Tensors) -> Tensors:
    return {OUTPUT: output} | {GRADIENT + name: tensor for name, tensor in by_parameter.items()}


def gradients_in(results: Tensors) -> Tensors:
    return {name.removeprefix(GRADIENT): t for name, t in results.items() if name != OUTPUT}


def has_backward(subject: Subject) -> bool:
    return all(getattr(layer, "has_backward", True) for layer in subject.layers.values())


def require_stock_checkpoint(subject: Subject, folder: Path, cause: str) -> None:
    with by_stock():
        expected = read_checkpoint(subject.models.save(subject.models.stock))
    saved = read_checkpoint(folder)
    wrong = [n for n in expected if n not in saved or not same_bits(saved[n], expected[n])]
    fail_on([f"The saved checkpoint lacks or changes {some(wrong)}."] if wrong else [], cause)


def read_checkpoint(folder: Path) -> Tensors:
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
