"""Choosing between a kernel and its reference, and showing a kernel to autograd and compile."""

import functools
import types
import warnings
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from . import backend
from ._ops import add_op_namespace_prefix

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN = (Tensor, nn.Parameter)
_warned: set[str] = set()


def use_kernel(x: Tensor, *others: Optional[Tensor]) -> bool:
    """Whether the kernel can take these tensors. Off the CPU, a no comes with a warning."""
    if x.is_cpu and not backend.INTERPRETED:
        return False
    obstacle = backend.obstacle(x)
    if obstacle is not None:
        return fall_back(obstacle)
    for tensor in (x, *others):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN:
            return fall_back(f"a {type(tensor).__name__} isn't a plain tensor")
        if tensor.dtype not in _DTYPES:
            return fall_back(f"there is no kernel for {tensor.dtype}")
    return True


def is_decoding(x: Tensor, row: Any, widest: int) -> bool:
    """Eager inference on a GPU, with a plain `row` as wide as `x`: no other test is needed.

    One token takes less time on the GPU than all the tests take on the host.
    """
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and type(row) is nn.Parameter
        and x.is_cuda
        and backend.AVAILABLE
        and x.dtype is row.dtype
        and x.dtype in _DTYPES
        and row.ndim == 1
        and 0 < row.numel() == x.shape[-1] <= widest
        and row.is_contiguous()
    )


@torch.compiler.assume_constant_result  # warns while tracing, so the graph stays whole
def fall_back(reason: str) -> bool:
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"Running PyTorch code in place of a kernel: {reason}.", stacklevel=2)
    return False


def needs_grad(*tensors: Optional[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def is_unhooked(layer: nn.Module) -> bool:
    """Whether `layer` runs its own code alone, over a weight that is plain and in place.

    It doesn't under hooks, offloading, quantising or sharding, and then it has to be called.
    """
    return (
        not layer._forward_hooks
        and not layer._forward_pre_hooks
        # `kernelize` binds a method here; offloading and other wrappers put a plain callable.
        and isinstance(layer.forward, types.MethodType)
        and type(layer.weight) is nn.Parameter
    )


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether reading `layer.weight` is the same as calling `layer`. Not so for an adapter."""
    return type(layer) is nn.Linear and "forward" not in layer.__dict__ and is_unhooked(layer)


def opaque(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Show a function to `torch.compile` as one op, whose outputs `fake` describes.

    Eager calls skip the op, which costs as much host time as the launch.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = add_op_namespace_prefix(function.__name__.lstrip("_"))
        op = torch.library.custom_op(name, function, mutates_args=())
        op.register_fake(fake)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else function(*args)

        return call

    return decorate


def contiguous(tensor: Optional[Tensor]) -> Optional[Tensor]:
    return None if tensor is None else tensor.contiguous()
