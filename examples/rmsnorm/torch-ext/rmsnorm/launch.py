"""Launching Triton kernels with little host time, which is what bounds decoding."""

import functools
from collections.abc import Sequence
from typing import Any, Union

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from .backend import INTERPRETED

Operand = Union[Tensor, TensorDescriptor, None]

# Triton's profiler hooks and their metadata, which cost host time even when no one listens.
_NO_HOOKS = (None, None, None)


class Launch:
    """A kernel with its `tl.constexpr` arguments and launch options fixed.

    The kernel takes tensors or their descriptors, then scalars, then constants. After the first
    call this goes straight to the compiled code, so list every integer in `do_not_specialize`.
    A constant named `OVERLAP` is set here: see `take_turn`.
    """

    def __init__(self, kernel: Any, **settings: Any) -> None:
        self.kernel = kernel
        self.settings = settings
        self.overlaps = "OVERLAP" in kernel.arg_names
        if self.overlaps:
            settings["OVERLAP"] = False
        self.constants = [settings[name] for name in kernel.arg_names if name in settings]
        self.compiled: dict[tuple, Any] = {}

    def __call__(self, programs: int, tensors: Sequence[Operand], *scalars: float) -> None:
        if INTERPRETED:
            self.kernel[(programs,)](*tensors, *scalars, **self.settings)
            return
        pointers: list[Any] = []
        traits: list[Any] = []  # all that Triton specialises on
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                traits.append(None)
            elif isinstance(tensor, TensorDescriptor):
                pointers.append(tensor)
                traits += (tensor.base.get_device(), tensor.base.dtype, *tensor.block_shape)
            else:
                pointer = tensor.data_ptr()
                pointers.append(pointer)
                traits += (tensor.get_device(), tensor.dtype, pointer % 16 == 0)
        key, device = tuple(traits), traits[0]
        compiled = self.compiled.get(key)
        if compiled is not None and device == torch.cuda.current_device():
            stream = triton.runtime.driver.active.get_current_stream(device)
            code = (compiled.function, compiled.packed_metadata, *_NO_HOOKS)
            compiled.run(programs, 1, 1, stream, *code, *pointers, *scalars, *self.constants)
            return
        devices = {str(getattr(t, "base", t).device) for t in tensors if t is not None}
        if len(devices) > 1:
            raise RuntimeError(f"Expected tensors on one device, but found {sorted(devices)}.")
        settings = {"enable_fp_fusion": True, **self.settings}
        if self.overlaps and is_hopper(device):
            settings.update(OVERLAP=True, launch_pdl=True)
        with torch.cuda.device(device):
            self.compiled[key] = self.kernel[(programs,)](*tensors, *scalars, **settings)


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """On Hopper a kernel starts while the one before it runs: call this before any load."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Starts bringing these addresses into L2. No value is read, so it may precede `take_turn`.

    It is for a few lines, from one program: in bulk it is slower than waiting.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1
        )


def cdiv(a: int, b: int) -> int:
    return -(-a // b)  # `triton.cdiv` takes microseconds


@functools.cache
def processor_count(device: int) -> int:
    return 1 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def is_hopper(device: int) -> bool:
    if INTERPRETED or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] == 9
