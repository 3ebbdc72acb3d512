"""A quick proof that a package reproduces a class or a function of a person's own."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import util
from itertools import count

import torch
from torch import nn

from ..compat.triton_scope import interpreting, told_to_packages
from ..core.errors import KernelgenError, one_line
from ..loading.original import with_kernels
from ..loading.package import Package
from ..model import Call
from ..model.nested import map_tensors, tensors_in
from ..model.original import Original
from .exact import in_float64
from .interpreter import Interpreter
from .outcomes import Failed, Skipped, StockFailed, by_stock
from .tensors import Tensors, cast, gradients, normal, poisoned_memory
from .tolerance import Reference, jittered, jittered_copy, judge, require_usable

_FALLS_BACK = "Running PyTorch code in place of a kernel: "


def try_on_examples(build: Callable[[], Package], originals: Mapping[str, Original]) -> str | None:
    """The first thing that goes wrong, as a clause, for these layers. See `try_before_writing`."""
    with told_to_packages(interpret=False) if util.find_spec("triton") else nullcontext():
        if fault := _fault(package := build(), originals):
            return fault
    files = (package.root / "build").rglob("*.py")
    if not util.find_spec("triton") or not any(b"triton.jit" in f.read_bytes() for f in files):
        return None
    with interpreting(), Interpreter().installed():
        fault = _fault(build(), originals)
    return fault and f"with its Triton code running, {fault}"


def _fault(package: Package, originals: Mapping[str, Original]) -> str | None:
    for layer, original in originals.items():
        stock = in_float32(original.small)
        try:
            with warnings.catch_warnings(record=True, action="always") as warned:
                kernel = with_kernels(package, copy.deepcopy(stock.module), layer)
                compare_modules(kernel, stock, train=False)
                if reasons := [str(w.message) for w in warned if _FALLS_BACK in str(w.message)]:
                    reason = reasons[0].removeprefix(_FALLS_BACK).rstrip(".")
                    return f"the example doesn't reach the kernel ({reason})"
                varied = spread(stock, spreadable(stock))
                for train in (False, True):
                    with suppress(StockFailed):
                        compare_modules(kernel, varied, train=train)
        except (Failed, Skipped) as failure:
            return failure.args[0][0].lower() + failure.args[0][1:].rstrip(".")
        except KernelgenError:
            raise
        except Exception as error:  # the package's code
            return f"it raises {one_line(error)}"
    return None


def in_float32(call: Call) -> Call:
    """A copy to compare on, whose floating-point arguments ask for gradients."""

    def prepared(tensor: torch.Tensor) -> torch.Tensor:
        return cast(tensor.detach(), torch.float32).requires_grad_(tensor.is_floating_point())

    args, kwargs = map_tensors(prepared, (call.args, call.kwargs))
    return replace(call, module=copy.deepcopy(call.module).float(), args=args, kwargs=kwargs)


def spreadable(call: Call) -> set[int]:
    """Which of its tensors may take any values: not masks, labels, or what a logarithm gets."""
    free: set[int] = set()
    for index, tensor in enumerate(tensors_in((call.args, call.kwargs))):
        if tensor.is_floating_point() and tensor.unique().numel() > 2:
            with suppress(Exception):  # the code refuses such values
                results = _results(
                    copy.deepcopy(call.module), spread(call, {*free, index}), torch.float32, 0, True
                )
                if all(result.isfinite().all() for result in results.values()):
                    free.add(index)
    return free


def takes_any_values(call: Call) -> bool:
    tensors = enumerate(tensors_in((call.args, call.kwargs)))
    floats = [index for index, tensor in tensors if tensor.is_floating_point()]
    try:
        _results(copy.deepcopy(call.module), spread(call, floats), torch.float32, 0, False)
    except Exception:  # the code's own refusal
        return False
    return True


def spread(call: Call, free: Collection[int], seed: int = 0) -> Call:
    """With values on both sides of zero, and beyond one, in those of its tensors.

    An example's are often all between 0 and 1, where a ReLU or a clamp does nothing or gives zeros.
    """
    indices = count()

    def changed(tensor: torch.Tensor) -> torch.Tensor:
        if (index := next(indices)) not in free:
            return tensor
        values = 3 * normal(tensor.shape, 1000 * seed + index + 100, tensor.device)
        return values.requires_grad_()

    args, kwargs = map_tensors(changed, (call.args, call.kwargs))
    return replace(call, args=args, kwargs=kwargs)


def compare_modules(kernel: nn.Module, stock: Call, *, train: bool) -> float:
    """Raises `Failed` unless the results, the gradients and the buffers afterwards agree."""

    def reference(draw: int, grad: bool) -> Reference:
        module = jittered_copy(stock.module, draw).train(train)
        with by_stock():
            own = _results(module, stock, torch.float32, draw, grad)
            with in_float64():
                exact = _results(module.double(), stock, torch.float64, draw, grad)
        return require_usable(Reference(own, exact))

    try:
        first, grad = reference(0, True), True
    except StockFailed:  # it has no backward pass, or none that is finite
        first, grad = reference(0, False), False
    with poisoned_memory():
        found = _results(kernel.train(train), stock, torch.float32, 0, grad)
    return judge(found, lambda draw: reference(draw, grad), first)


def _results(module: nn.Module, call: Call, dtype: torch.dtype, draw: int, grad: bool) -> Tensors:
    def leaf(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            return tensor
        exact = jittered(tensor, draw) if draw else tensor
        return exact.detach().to(dtype).requires_grad_(grad)

    leaves = map_tensors(leaf, (call.args, call.kwargs))
    module.zero_grad()
    with repeatable(module), torch.set_grad_enabled(grad):
        args, kwargs = map_tensors(torch.clone, leaves)  # which the code may write to
        outputs = tensors_in(module(*args, **kwargs))
        found = {f"result {index}": y.detach() for index, y in enumerate(outputs, 1)}
        found |= {f"buffer {name}": b.detach().clone() for name, b in module.named_buffers()}
        for index, given in enumerate(tensors_in((args, kwargs)), 1):
            found[f"argument {index} afterwards"] = given.detach()
        if ends := [y for y in outputs if y.requires_grad]:
            noise = [normal(y.shape, seed, y.device).to(y.dtype) for seed, y in enumerate(ends)]
            torch.autograd.backward(ends, noise)
            for index, x in enumerate(tensors_in(leaves), 1):
                if x.requires_grad:
                    zeros = torch.zeros_like(x)
                    found[f"gradient of argument {index}"] = zeros if x.grad is None else x.grad
            found |= {f"gradient of {name}": tensor for name, tensor in gradients(module).items()}
    return {name: _comparable(tensor) for name, tensor in found.items()}


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """A mask may hold infinities on purpose. They have to be in the same places."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return tensor
    return torch.where(tensor.isinf(), tensor.sign() * 12345, tensor)


@contextmanager
def repeatable(module: nn.Module) -> Iterator[None]:
    """The block draws the same random numbers each time, and leaves the buffers as they were."""
    buffers = [(part, name, b) for part in module.modules() for name, b in part._buffers.items()]
    values = [None if buffer is None else buffer.clone() for _, _, buffer in buffers]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(0)
        try:
            yield
        finally:
            for (part, name, _), value in zip(buffers, values, strict=True):
                part._buffers[name] = value
