"""Where the CUDA kernels can run."""

from typing import Optional

import torch
from torch import Tensor

from .._ops import ops

# If no binary was built for this Torch's CUDA version, the loader picks a variant without one.
AVAILABLE = hasattr(ops, "compiled")
INTERPRETED = False
DTYPES = (torch.float16, torch.float32, torch.bfloat16)

_NO_BINARY = (
    f"the package has no binary for Torch {torch.__version__} with CUDA {torch.version.cuda}"
)


def obstacle(x: Tensor) -> Optional[str]:
    """Why the kernels can't run on the device of `x`, or None if they can."""
    if not x.is_cuda:
        return f"there are no kernels for {x.device.type}"
    return None if AVAILABLE else _NO_BINARY
