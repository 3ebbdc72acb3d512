"""Loads packages as the loader does under a CUDA Torch, on a machine that may have no GPU.

Arguments: a CUDA version, then folders or repo ids. Prints the ops of each package's binary.
"""

import json
import sys
from pathlib import Path

import kernels
import torch

torch.version.cuda, *targets = sys.argv[1:]
seen = []
for target in targets:
    if Path(target).exists():
        package = kernels.get_local_kernel(Path(target))
    else:
        package = kernels.get_kernel(target, version=1, trust_remote_code=True)
    backend, norm = (
        sys.modules[f"{package.__name__}.{name}"] for name in ("_support.backend", "rms_norm")
    )
    seen.append(norm.kernel._any_norm.name() if backend.AVAILABLE else None)
print(json.dumps(seen))
