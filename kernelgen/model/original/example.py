"""An example: a class or a function, with the arguments that its two functions give."""

import inspect
import random
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..calls import Call
from ..nested import map_tensors
from ..quiet import own_randomness, quietly
from .sizes import Making, Sizes, cropped

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
META, CPU = torch.device("meta"), torch.device("cpu")


class Function(nn.Module):
    """A function, where a module is wanted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


@dataclass(frozen=True, eq=False)
class Example:
    target: Any  # a subclass of `nn.Module`, or a function
    get_init_inputs: Callable[[], Any]
    get_inputs: Callable[[], Any]

    @property
    def is_function(self) -> bool:
        return not isinstance(self.target, type)

    def build(self, sizes: Sizes, device: torch.device, seed: int = 0) -> Call:
        """The module in `eval()`, and its arguments. It hasn't been called yet."""
        module: nn.Module = Function(self.target)
        if not self.is_function:
            args, kwargs = self.init_arguments(sizes, device)
            module = _made(lambda: self.target(*args, **kwargs), Sizes(), device, seed).to(device)
        call = Call("", module.eval(), *self.arguments(sizes, device, seed), None)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            called(call)  # which gives them their shapes
        if device != META:
            _vary_constants(module, seed)
        return call

    def arguments(self, sizes: Sizes, device: torch.device, seed: int = 0) -> Arguments:
        callee = self.target if self.is_function else self.target.forward
        given = sizes.settings(_split(_made(self.get_inputs, sizes, device, seed), callee))
        return map_tensors(lambda tensor: cropped(tensor.detach(), sizes).to(device), given)

    def init_arguments(self, sizes: Sizes, device: torch.device) -> Arguments:
        given = [] if self.is_function else _made(self.get_init_inputs, sizes, device, 0)
        return sizes.settings(_split(given, self.target))


def called(call: Call, grad: bool = False) -> Call:
    """`call` with its result. The code gets copies, since it may write to its arguments."""
    with quietly(), own_randomness(0), redirect_stdout(sys.stderr), torch.set_grad_enabled(grad):
        args, kwargs = map_tensors(torch.clone, (call.args, call.kwargs))
        return replace(call, output=call.module(*args, **kwargs))


def _made(make: Callable[[], Any], sizes: Sizes, device: torch.device, seed: int) -> Any:
    seed %= 2**32
    gpus = [device] * (device.type == "cuda")
    with quietly(), own_randomness(seed), torch.random.fork_rng(gpus), redirect_stdout(sys.stderr):
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            with torch.no_grad(), Making(sizes, device):  # a graph can't be copied with a module
                return make()
        except Exception:
            if device != META:
                raise
        with torch.no_grad(), Making(sizes, device, real_up_to=2**20):  # it may call `item()`
            return make()


def _split(given: Any, callee: Any) -> Arguments:
    """A dict at the end holds keyword arguments, if the callee has parameters of those names."""
    if isinstance(given, dict):
        return (), given
    args = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    if not (args and type(args[-1]) is dict):
        return args, {}
    *before, last = args
    parameters = inspect.signature(callee).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not (takes_any or last.keys() <= parameters.keys()):
        return args, {}
    is_pair = len(before) == 1 and type(before[0]) in (list, tuple)  # `[args, kwargs]`
    return tuple(before[0] if is_pair else before), last


@torch.no_grad()
def _vary_constants(module: nn.Module, seed: int) -> None:
    """A norm starts with weights of one and biases of zero, which would hide a kernel's faults."""
    generator = torch.Generator().manual_seed(seed)
    statistics = [b for name, b in module.named_buffers() if "running_" in name]
    for tensor in (*module.parameters(), *statistics):
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            noise = (torch.rand(tensor.shape, generator=generator) - 0.5).to(tensor)
            tensor.add_(noise * (tensor if tensor.any() else 1))
