"""The workloads of a project that was written with `--from`: each example, at its own sizes."""

from collections.abc import Iterator
from functools import partial

import torch

from ..benchmark.gpu import Call
from ..benchmark.referee import floats_in
from ..compare.exact import in_float64
from ..compare.tensors import normal
from ..loading.original import load_example, originals_of
from ..loading.package import Package
from ..model.nested import map_tensors
from .job import Job, Workload
from .stopwatch import Stopwatch


def example_workloads(_: Job, package: Package, stopwatch: Stopwatch) -> Iterator[Workload]:
    for backward in (False, True):
        for layer in originals_of(package):
            arguments = package, layer, stopwatch.device, backward
            name = f"{layer} with its gradients" if backward else layer
            yield Workload(name, partial(_start, *arguments), partial(_exact, *arguments))


def _exact(package: Package, layer: str, device: torch.device, backward: bool) -> object:
    call = _start(package, layer, device, backward, is_exact=True)
    with in_float64():
        return call()


def _start(
    package: Package, layer: str, device: torch.device, backward: bool, is_exact: bool = False
) -> Call:
    dtype = torch.float64 if is_exact else None
    example = load_example(package, device, dtype=dtype, layer=layer, kernels=not is_exact)
    given = example.args, example.kwargs
    leaves = [t.requires_grad_(backward) for t in floats_in(given)]
    leaves += [weight for weight in example.module.parameters() if weight.requires_grad]
    noises: list[torch.Tensor] = []

    def call() -> list[torch.Tensor]:
        # Autograd lets no code write to a leaf.
        args, kwargs = map_tensors(torch.clone, given) if backward else given
        with torch.set_grad_enabled(backward):
            results = floats_in(example.module(*args, **kwargs))
        if not (backward and (ends := [y for y in results if y.requires_grad])):
            return results
        noises[:] = noises or [normal(y.shape, 0, device).bfloat16().to(y.dtype) for y in ends]
        grads = torch.autograd.grad(ends, leaves, noises, materialize_grads=True)
        return [*(y.detach() for y in results), *grads]

    return call
