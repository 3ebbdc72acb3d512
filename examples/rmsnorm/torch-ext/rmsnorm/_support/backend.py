"""Where the Triton kernels can run."""

import functools
import os
import shutil
from typing import Optional

import torch
from torch import Tensor

try:
    import triton
    from triton.language.extra.cuda import gdc_wait  # noqa: F401  (launch.py needs these two)
    from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: F401

    AVAILABLE = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)
except ImportError:
    AVAILABLE = False

INTERPRETED = AVAILABLE and os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter computes with NumPy, which has no bfloat16.
DTYPES = (torch.float16, torch.float32, *([] if INTERPRETED else [torch.bfloat16]))
OLDEST_GPU, OLDEST_WITH_TENSOR_CORES = (7, 0), (8, 0)  # NVIDIA's compute capability

_gpu_obstacles: dict[int, Optional[str]] = {}


def obstacle(x: Tensor) -> Optional[str]:
    """Why the kernels can't run on the device of `x`, or None if they can."""
    if not AVAILABLE:
        return "the kernels need Triton 3.6 or newer, which comes with Torch 2.10"
    if x.is_cuda:
        return _gpu_obstacle(x.get_device())
    return None if x.is_cpu else f"there are no kernels for {x.device.type}"


@torch.compiler.assume_constant_result
def has_tensor_cores(device: int) -> bool:
    """Whether `tl.dot` uses them. Without, a kernel that is built on it loses to PyTorch's."""
    return INTERPRETED or bool(torch.version.hip) or _capability(device) >= OLDEST_WITH_TENSOR_CORES


def nvidia_arch(device: int) -> int:
    """Such as 90 for Hopper, or 0 where PTX doesn't run."""
    major, minor = (0, 0) if INTERPRETED or torch.version.hip else _capability(device)
    return 10 * major + minor


@functools.cache
def _capability(device: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@torch.compiler.assume_constant_result
def _gpu_obstacle(device: int) -> Optional[str]:
    if device not in _gpu_obstacles:
        _gpu_obstacles[device] = None if INTERPRETED else _examine(device)
    return _gpu_obstacles[device]


def _examine(device: int) -> Optional[str]:
    capability = torch.cuda.get_device_capability(device)
    if not torch.version.hip and capability < OLDEST_GPU:
        return "Triton can't compile for this GPU, which is sm_{}{}".format(*capability)
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if os.name == "posix" and not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return "Triton needs a C compiler, so install gcc or set CC"
    try:
        triton.runtime.driver.active.get_current_target()  # the first call builds a C module
    except Exception as error:  # such as missing Python headers, or no libcuda.so
        return f"Triton's driver doesn't start ({type(error).__name__}: {error})"
    return None
