"""A view gives what its contiguous copy would, and so does a strided or expanded gradient."""

from dataclasses import replace
from functools import partial

import torch

from ..harness.cases import FEW, ONE, Change, LayerCase
from ..harness.layer_trial import try_all
from ..harness.subject import Subject


def _in_larger(grow: dict[int, int], step: int, tensor: torch.Tensor) -> torch.Tensor:
    """The same values, as a slice of a tensor that is larger along `grow`, and NaN elsewhere."""
    shape, index = list(tensor.shape), [slice(None)] * tensor.ndim
    for axis, extra in grow.items() if tensor.ndim else ():
        axis = min(axis, tensor.ndim - 1)
        shape[axis] = shape[axis] * step + extra
        index[axis] = slice(extra, None, step)
    return tensor.new_full(shape, torch.nan)[tuple(index)].copy_(tensor)


def _transposed(a: int, b: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(a, b).contiguous().transpose(a, b) if tensor.ndim > 1 else tensor


def _misaligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_full([tensor.numel() + 1], torch.nan)[1:].view(tensor.shape).copy_(tensor)


def _expanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_ones(()).expand(tensor.shape)


LAYOUTS: dict[str, Change] = {
    "x[:, ::2]": partial(_in_larger, {1: 0}, 2),
    "x[:, 3:]": partial(_in_larger, {1: 3}, 1),
    "x[..., ::2]": partial(_in_larger, {-1: 0}, 2),
    "x[..., 8:]": partial(_in_larger, {-1: 8}, 1),
    "x.transpose(0, 1)": partial(_transposed, 0, 1),
    "x.transpose(-2, -1)": partial(_transposed, -2, -1),
    "contiguous, but not 16-byte aligned": _misaligned,
}


def run(subject: Subject) -> str:
    half = subject.half
    # The first case is plain, so that code compiled for an aligned tensor is there to be misused.
    kinds = [LayerCase(ONE), LayerCase(FEW, half), LayerCase(FEW, grad=True)]
    cases = list(kinds)
    for name, layout in LAYOUTS.items():
        cases += [replace(kind, note=f"input as {name}", layout=layout) for kind in kinds]
        cases += [LayerCase(grad=True, note=f"gradient as {name}", gradient=layout)]
    cases += [
        LayerCase((2, 1), note="input as x[:, -1:]", layout=LAYOUTS["x[:, 3:]"]),
        LayerCase(grad=True, note="the expanded gradient of y.sum()", gradient=_expanded),
    ]
    return try_all(
        subject,
        [(pair, case) for case in cases for pair in subject.pairs],
        "the kernel assumes a contiguous or aligned tensor. Pass strides, or call .contiguous().",
    )
