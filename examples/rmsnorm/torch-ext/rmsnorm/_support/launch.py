"""Launching Triton kernels with little CPU overhead, which is what limits decoding speed."""

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional, Union

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from .backend import INTERPRETED, nvidia_arch
from .card_table import tuned
from .runtime import leaves, recording

Operand = Union[Tensor, TensorDescriptor, tuple, None]  # a tuple holds tensors, or more tuples

# The direct launch depends on Triton's internals, and was tested with these releases.
_KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
# Triton's profiler hooks and their metadata are left out: they take time even with no profiler.
_NO_HOOKS = (None, None, None)


class Direct(NamedTuple):
    """A compiled kernel, as Triton's own launcher takes it."""

    device: int
    is_only_device: bool
    current_stream: Callable[[int], int]
    run: Callable[..., None]
    code: tuple
    compiled: Any  # Triton unloads the code when this is freed


class Launch:
    """A kernel with its `tl.constexpr` arguments and launch options fixed.

    The kernel takes tensors or their descriptors, then scalars, then constants. On NVIDIA, a call
    like an earlier one skips Triton's dispatch and runs the compiled code directly. That is fastest
    if the scalars are annotated and the integers are listed in `do_not_specialize`.
    A constant named `OVERLAP` is set here, unless it is given: see `take_turn`.
    """

    def __init__(self, kernel: Any, **settings: Any) -> None:
        self.kernel = kernel
        self.settings = settings
        self.overlaps = "OVERLAP" in kernel.arg_names and "OVERLAP" not in settings
        if self.overlaps:
            settings["OVERLAP"] = False
        self.constants = [settings[name] for name in kernel.arg_names if name in settings]
        self.unspecialized = _count_unspecialized(kernel)
        self.compiled: dict[tuple, Optional[Direct]] = {}  # None where Triton has to dispatch

    def __call__(
        self, programs: int, tensors: Sequence[Operand], *scalars: float
    ) -> Optional[Direct]:
        """Returns the direct launch that would do the same, if there is one."""
        if recording.recorder is not None:
            return recording.recorder.launch(self, programs, tensors, scalars)
        if INTERPRETED:
            self.kernel[(programs,)](*tensors, *scalars, **self.settings)
            return None
        pointers: list[Any] = []
        traits: list[Any] = []  # all that Triton specialises on for NVIDIA
        tensor: Any
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                traits.append(None)
            elif type(tensor) is TensorDescriptor:
                pointers.append(tensor)
                traits += (tensor.base.get_device(), tensor.base.dtype, *tensor.block_shape)
            elif type(tensor) is tuple:
                pointers.append(_addresses(tensor, traits))
            else:
                pointer = tensor.data_ptr()
                pointers.append(pointer)
                traits += (tensor.get_device(), tensor.dtype, pointer % 16 == 0)
        if len(scalars) > self.unspecialized:
            traits += map(_scalar_traits, scalars[: len(scalars) - self.unspecialized])
        key = tuple(traits)
        direct = self.compiled.get(key)
        if direct is not None:
            device, is_only_device, current_stream, run, code, _ = direct
            if is_only_device or device == torch.cuda.current_device():
                stream = current_stream(device)
                run(programs, 1, 1, stream, *code, *pointers, *scalars, *self.constants)
                return direct
        self._dispatch(key, programs, tensors, scalars)
        direct = self.compiled[key]
        return direct if direct and direct.device == torch.cuda.current_device() else None

    def _dispatch(
        self, key: tuple, programs: int, tensors: Sequence[Operand], scalars: tuple
    ) -> None:
        """Launch through Triton, which compiles if it has to, and prepare the direct launch."""
        present = [getattr(t, "base", t) for t in leaves(tensors)]
        device = present[0].get_device()
        if any(tensor.get_device() != device for tensor in present):
            devices = sorted({str(tensor.device) for tensor in present})
            raise RuntimeError(f"Expected tensors on one device, but found {devices}.")
        settings = {"enable_fp_fusion": True, **self.settings}
        if self.overlaps and overlaps(device):
            settings.update(OVERLAP=True, launch_pdl=True)
        with torch.cuda.device(device):
            compiled = self.kernel[(programs,)](*tensors, *scalars, **settings)
        if key not in self.compiled:
            self.compiled[key] = None
            if self._can_launch_directly(compiled, len(tensors), scalars):
                code = (compiled.function, compiled.packed_metadata, *_NO_HOOKS)
                current_stream = triton.runtime.driver.active.get_current_stream
                is_only = torch.cuda.device_count() == 1
                direct = Direct(device, is_only, current_stream, compiled.run, code, compiled)
                self.compiled[key] = direct

    def _can_launch_directly(self, compiled: Any, tensors: int, scalars: tuple) -> bool:
        """Whether our key tells apart all that Triton's does, and arguments can go by position."""
        constant = [False] * (tensors + len(scalars)) + [True] * len(self.constants)
        return (
            triton.__version__.startswith(_KNOWN_TRITONS)
            and isinstance(self.kernel, triton.JITFunction)  # an autotuner chooses at each call
            and hasattr(compiled, "packed_metadata")
            # AMD's back end specialises on more, such as whether a storage is under 2 GiB.
            and compiled.metadata.target.backend == "cuda"
            and [parameter.is_constexpr for parameter in self.kernel.params] == constant
            and all(type(scalar) in (int, float, bool, type(None)) for scalar in scalars)
        )


cached_launch = functools.cache(Launch)  # for many sizes that share their settings


def _addresses(tensors: Any, traits: list[Any]) -> Any:
    """In the same tuples. This adds to `traits` as a launch does."""
    if type(tensors) is tuple:
        traits.append(len(tensors))
        return tuple([_addresses(tensor, traits) for tensor in tensors])
    pointer = tensors.data_ptr()
    traits += (tensors.get_device(), tensors.dtype, pointer % 16 == 0)
    return pointer


def _count_unspecialized(kernel: Any) -> int:
    """How many of the last scalars have one compiled form, whatever their values are."""
    count = 0
    for parameter in reversed(getattr(kernel, "params", ())):
        if not parameter.is_constexpr:
            kind = getattr(parameter, "annotation_type", "")
            is_integer = kind.startswith(("i", "u"))
            if not (parameter.do_not_specialize if is_integer else kind.startswith(("fp", "bf"))):
                break
            count += 1
    return count


def _scalar_traits(value: Any) -> Any:
    """Triton compiles an integer apart if it is 1 or a multiple of 16, and by its width."""
    if type(value) is not int:
        return type(value)
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31, value < 2**63


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Waits for the previous kernel's results. Call this before any load.

    Where it `overlaps`, a kernel starts while the previous one still runs.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Starts bringing these addresses into L2. No value is read, so it may precede `take_turn`.

    Use it for a few cache lines, from one program. For more, it is slower than a plain load.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1
        )


def are_aligned(tensors: Sequence[Tensor]) -> bool:
    """To 16 bytes. Unlike the addresses themselves, that holds for every replay of a tape."""
    with torch._C.DisableTorchFunction():
        return not any(tensor.data_ptr() % 16 for tensor in tensors)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)  # `triton.cdiv` takes microseconds


@functools.cache
def processor_count(device: int) -> int:
    return 1 if INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def shared_bytes(device: int) -> int:
    """The most that one program can have."""
    card = None if INTERPRETED else torch.cuda.get_device_properties(device)
    return getattr(card, "shared_memory_per_block_optin", 2**16)


@functools.cache
@tuned(lambda device: [True] if nvidia_arch(device) >= 90 else [])
def overlaps(device: int) -> bool:
    """Whether to use programmatic dependent launch."""
    return is_hopper(device)


@functools.cache
def is_hopper(device: int) -> bool:
    """Whether the rules that were measured on Hopper apply. It isn't a test of any ability."""
    if INTERPRETED or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device)[0] == 9
