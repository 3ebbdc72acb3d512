"""Where the CUDA kernels can run."""

from typing import Optional

import torch
from torch import Tensor

from ._ops import ops

# The loader takes a variant with no binary when none was built for this Torch's CUDA version.
AVAILABLE = hasattr(ops, "compiled")
INTERPRETED = False

_NO_BINARY = (
    f"the package has no binary for Torch {torch.__version__} with CUDA {torch.version.cuda}"
)


def obstacle(x: Tensor) -> Optional[str]:
    """Why the kernels can't run where `x` lives, if they can't."""
    if not x.is_cuda:
        return f"there are no kernels for {x.device.type}"
    return None if AVAILABLE else _NO_BINARY
