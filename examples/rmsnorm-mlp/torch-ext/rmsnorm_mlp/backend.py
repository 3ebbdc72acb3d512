"""Where the Triton kernels can run."""

import importlib.util
import os
from typing import Optional

from torch import Tensor

AVAILABLE = importlib.util.find_spec("triton") is not None
INTERPRETED = AVAILABLE and os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(x: Tensor) -> Optional[str]:
    """Why the kernels can't run where `x` lives, if they can't."""
    if not AVAILABLE:
        return "Triton isn't installed"
    if x.is_cuda or x.is_cpu:
        return None
    return f"there are no kernels for {x.device.type}"
