"""The class or the function that a project was made from, with the project's kernels."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from ..core.errors import UsageError, suggest
from ..core.project import StrPath
from ..model import Call
from ..model.nested import map_tensors
from ..model.original import Original, Originals
from ..model.original.example import Function
from ..model.original.sizes import Sizes
from .package import Package, open_package
from .patching import import_without_bytecode


def load_example(
    project: StrPath | None = None,
    device: torch.device | str = "cuda",
    *,
    dtype: torch.dtype | None = None,
    layer: str | None = None,
    kernels: bool = True,
) -> Call:
    """The example at its full size. Run it as `call.module(*call.args, **call.kwargs)`.

    The module is in `eval()`, and a function comes inside one. `layer` chooses among a project's
    kernels; the default is the first. Without `kernels` it is the original, with the same numbers.
    """
    package = open_package(project)
    originals = originals_of(package)
    layer = layer or next(iter(originals))
    if layer not in originals:
        raise UsageError(f"The project has no kernel {layer}.", suggest(layer, originals))
    call = example_in(originals[layer], Sizes(), torch.device(device), dtype)
    return replace(call, module=with_kernels(package, call.module, layer)) if kernels else call


def example_in(
    original: Original, sizes: Sizes, device: torch.device, dtype: torch.dtype | None
) -> Call:
    call = original.example.build(sizes, device)
    if dtype is None:
        return call
    given = call.args, call.kwargs
    args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, given)
    return replace(call, module=call.module.to(dtype), args=args, kwargs=kwargs)


def originals_of(package: Package) -> Mapping[str, Original]:
    """By layer. Only a project on this machine has them, so a Hub repo's code never runs here."""
    if package.project is None or package.project.has_model:
        raise UsageError(f"{package} isn't a project that was written with --from.")
    return Originals(package.project.model, package.project).by_layer


def with_kernels(package: Package, module: nn.Module, layer: str) -> nn.Module:
    """`module` itself, changed. For a `Function`, one that holds the package's."""
    loaded = import_without_bytecode(package)
    if isinstance(module, Function):
        return Function(getattr(loaded, layer)).train(module.training)
    return loaded.kernelize(module)
