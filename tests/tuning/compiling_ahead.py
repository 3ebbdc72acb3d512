"""Compiles a package's kernel in other processes, for a GPU that isn't here.

It needs a process without the interpreter. It prints the kernel's name if that came from the cache.
"""

import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from kernels import get_local_kernel
from triton.compiler import ASTSource

from kernelgen.compat import gpus
from kernelgen.tuning.compilers import Compilers

package = get_local_kernel(Path(sys.argv[1]))
matmuls = import_module(f"{package.__name__}.mlp.projection_kernel")
gpus._use_driver(gpus.GPUS[0])
launch = matmuls._row_plan((64,), (), 64, "silu", False, 1.0, 0.0).launch
x = torch.empty(64, dtype=torch.half)
arguments = x, None, None, x, x, *[None] * 11, 1e-6

with (
    closing(Compilers(package.__name__, Path(package.__file__).parent)) as compilers,
    patch.object(ASTSource, "make_ir", side_effect=AssertionError("It was compiled here.")),
):
    with compilers.ahead():
        assert launch.kernel[(1,)](*arguments, **launch.settings) is None
    with compilers.awaited(lambda left: None):
        print(launch.kernel.warmup(*arguments, grid=(1,), **launch.settings).name)
