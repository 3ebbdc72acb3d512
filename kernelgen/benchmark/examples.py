"""A kernel that `--from` wrote, on its example at full size, against the original code."""

import copy
import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UsageError
from ..loading.original import example_in, with_kernels
from ..loading.package import Package
from ..model.nested import tensors_in
from ..model.original import Original
from ..model.original.sizes import Sizes
from .agenda import Shape
from .contenders import DTYPE
from .gpu import Call, Gpu
from .layers import CACHES_TO_FILL, MOST_SETS, Problem, Steps, compiled_entrant, digest_of
from .race import Entrant, Rules, race
from .referee import floats_in
from .results import Case
from .roofline import limits_of, work_of


def time_example(
    gpu: Gpu, package: Package, layer: str, original: Original, shape: Shape, peers: Collection[str]
) -> Case | None:
    """None for the backward pass of code that has none."""
    example = example_in(original, _sizes(original, shape), gpu.device, DTYPE)
    stock, arguments = [example.module], (example.args, example.kwargs)
    kernel = [with_kernels(package, copy.deepcopy(example.module), layer)]
    with torch.no_grad():
        outputs = tensors_in(Problem(arguments, (), ()).call(stock)())
    generator = torch.Generator(gpu.device).manual_seed(1)
    ends = floats_in(outputs) if shape.backward else []
    gradients = [torch.empty_like(end).normal_(generator=generator) for end in ends]
    if shape.backward and not original.is_differentiable:
        return None

    x, *others = tensors_in(arguments) or outputs
    work = work_of(stock, x.reshape(x.shape or 1), [*others, *outputs], shape.backward)
    sets = min(math.ceil(CACHES_TO_FILL * gpu.cache_bytes / work.bytes), MOST_SETS)
    del outputs, ends
    # An example can fill much of the GPU, so entrants share its tensors where no cache holds them.
    problem = Problem(arguments, gradients, (), every_input=True, copies=sets > 1)
    digest = partial(_digest, backward=shape.backward)
    with torch.set_grad_enabled(shape.backward):
        precise = [copy.deepcopy(example.module).float()]
        reference = digest(problem.call(precise, dtype=torch.float32)())
    del precise

    def calls(steps: Steps, wrap: Any = list) -> list[Call]:
        return [problem.call(steps, wrap) for _ in range(sets)]

    entrants = [
        Entrant("stock", "stock", partial(calls, stock)),
        Entrant("kernel", "kernel", partial(calls, kernel)),
        *([compiled_entrant(partial(calls, stock))] if "compile" in peers else []),
        *(limits_of(work, [stock], x, sets) if x.is_floating_point() else []),
    ]
    figures = race(gpu, entrants, Rules(digest, reference, grad=shape.backward))
    amount, unit = work.rated()
    label = "x".join(map(str, x.shape)) + "+backward" * shape.backward
    return Case(layer, label, work=amount, unit=unit, figures=figures)


def _sizes(original: Original, shape: Shape) -> Sizes:
    if not shape.rows:
        return Sizes()
    if (sizes := original.shrinker.free_rows).rows is None:
        raise UsageError(f"The first size of {original.name}'s example is tied to others.")
    return sizes.with_rows(shape.rows)


def _digest(result: Any, backward: bool) -> list[Tensor]:
    """Indices and flags are results too."""
    whole = [tensor.float() for tensor in tensors_in(result) if not tensor.is_floating_point()]
    return [*digest_of(result, backward), *whole]
