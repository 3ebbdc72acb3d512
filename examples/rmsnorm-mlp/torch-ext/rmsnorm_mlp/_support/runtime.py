"""Choosing between a kernel and its reference, and making a kernel work with torch.compile."""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._ops import add_op_namespace_prefix
from . import backend

PLAIN = (Tensor, nn.Parameter)
_warned: set[str] = set()


class _Recording(threading.local):
    recorder: Any = None  # set while this thread's launches go on a tape, to be replayed


recording = _Recording()


def leaves(operands: Sequence[Any]) -> Iterator[Any]:
    """A launch's tensors and descriptors, out of their tuples."""
    for operand in operands:
        if operand is not None:
            yield from leaves(operand) if type(operand) is tuple else [operand]


def use_kernel(x: Tensor, *others: Optional[Tensor]) -> bool:
    """Whether the kernel can take these tensors. If not, it warns once, except on a CPU."""
    if x.is_cpu and not backend.INTERPRETED:
        return False
    obstacle = backend.obstacle(x)
    if obstacle is not None:
        return fall_back(obstacle)
    if is_transforming():
        return fall_back("the kernels don't support torch.func, forward-mode AD, tracing or export")
    for tensor in (x, *others):
        if tensor is None:
            continue
        if type(tensor) not in PLAIN:
            return fall_back(f"a {type(tensor).__name__} isn't a plain tensor")
        if tensor.dtype not in backend.DTYPES:
            where = " in Triton's interpreter" * backend.INTERPRETED
            return fall_back(f"there is no kernel for {tensor.dtype}{where}")
    return True


@torch.compiler.assume_constant_result
def is_transforming() -> bool:
    """Whether PyTorch has to see each operation, which it can't inside a kernel.

    That is so under torch.func (vmap and others), forward-mode AD, jit.trace, export and make_fx.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch.compiler.is_exporting()
        or (is_in_torch_dispatch_mode() and _is_making_fx())
    )


def _is_making_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None


def fits_a_row(x: Tensor, widest: int, *parameters: Optional[Tensor]) -> bool:
    """Whether a kernel that holds a whole row can take `x`, with parameters of one row each."""
    width = x.shape[-1]
    if not 0 < width <= widest:
        return fall_back(f"the kernel takes widths from 1 to {widest}")
    for parameter in parameters:
        if parameter is not None and parameter.shape != (width,):
            return fall_back("a parameter isn't one row as wide as the input")
    return True


def is_decoding(x: Tensor, row: Any, widest: int) -> bool:
    """Whether this is eager inference on a GPU, with a plain parameter `row` as wide as `x`.

    If so, an op can skip its other checks, which take longer than the kernel does for one token.
    """
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and type(row) is nn.Parameter
        and x.is_cuda
        and backend.obstacle(x) is None
        and not is_transforming()
        and x.dtype is row.dtype
        and x.dtype in backend.DTYPES
        and row.ndim == 1
        and 0 < row.numel() == x.shape[-1] <= widest
        and row.is_contiguous()
    )


@torch.compiler.assume_constant_result  # warns while tracing, which avoids a graph break
def fall_back(reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"Running PyTorch code in place of a kernel: {reason}.", stacklevel=2)
    return False


def needs_grad(*tensors: Optional[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator takes three times as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast_dtype(x: Tensor) -> Optional[torch.dtype]:
    """For the device of `x`, or None if autocast is off."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocasts(x: Tensor) -> bool:
    """Whether autocast would give a matmul of `x` another dtype."""
    dtype = autocast_dtype(x)
    return dtype is not None and dtype != x.dtype


def widened_by_autocast(x: Any) -> Any:
    """For a step that autocast runs in float32. A float32 input makes the kernel do the same."""
    return x.float() if torch.is_autocast_enabled("cuda") and x is not None and x.is_cuda else x


def is_dispatch_observed() -> bool:
    """Whether a dispatch mode sees each op, as selective checkpointing does.

    That saves ops' results and hands them back later, so no op may write to an `out` argument.
    """
    return torch._C._len_torch_dispatch_stack() > 0


def opaque(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as one custom op for `torch.compile`. `fake` describes its outputs.

    Eager calls bypass the op, because dispatching it takes as long as the launch itself.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not backend.AVAILABLE:  # it is never called, and an old Torch couldn't register it
            return function
        name = add_op_namespace_prefix(function.__name__.lstrip("_"))
        tags = [torch.Tag.needs_exact_strides]
        op = torch.library.custom_op(name, function, mutates_args=(), tags=tags)

        @op.register_fake
        def trace(*args: Any) -> Any:
            _declare_to_inductor(name)
            return fake(*args)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else function(*args)

        return call

    return decorate


def _declare_to_inductor(op: str) -> None:
    """Torch 2.11 formats the whole history of an undeclared op's inputs, for a log message.

    That doubles with each residual sum before it, so a deep model would never finish compiling.
    """
    from torch._inductor import lowering  # slow to import

    getattr(lowering, "FALLBACK_ALLOW_LIST", set[str]()).add(op)


def contiguous(tensor: Optional[Tensor]) -> Optional[Tensor]:
    return None if tensor is None else tensor.contiguous()
