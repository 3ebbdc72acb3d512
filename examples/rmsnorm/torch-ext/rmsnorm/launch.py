"""Launching Triton kernels with little host time, which is what bounds decoding."""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .backend import INTERPRETED

# Triton's profiler hooks and their metadata, which cost host time even when no one listens.
_NO_HOOKS = (None, None, None)


class Launch:
    """A kernel with its `tl.constexpr` arguments and launch options fixed.

    The kernel takes tensors, then scalars, then constants. After the first call this goes straight
    to the compiled code, so list every integer scalar in the kernel's `do_not_specialize`.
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

    def __call__(self, programs: int, tensors: Sequence[Optional[Tensor]], *scalars: float) -> None:
        if INTERPRETED:
            self.kernel[(programs,)](*tensors, *scalars, **self.settings)
            return
        pointers: list[Optional[int]] = []
        traits: list[Any] = []  # all that Triton specialises on
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                traits.append(None)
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
        devices = {str(tensor.device) for tensor in tensors if tensor is not None}
        if len(devices) > 1:
            raise RuntimeError(f"Expected tensors on one device, but found {sorted(devices)}.")
        settings = {"enable_fp_fusion": True, **self.settings}
        if self.overlaps:
            settings.update(overlap_settings(device))
        with torch.cuda.device(device):
            self.compiled[key] = self.kernel[(programs,)](*tensors, *scalars, **settings)


def overlap_settings(device: int) -> dict[str, bool]:
    return {"OVERLAP": True, "launch_pdl": True} if is_hopper(device) else {"OVERLAP": False}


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
