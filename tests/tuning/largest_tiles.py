"""Prints the shared memory that the deepest matmul candidates leave free, on a card with little.

An entry serves longer sums than it was compiled for. This needs a process without the interpreter.
"""

import torch

from kernelgen.compat.gpus import GPUS, compiled_for, pretending
from kernelgen.templates import package
from kernelgen.templates.package.mlp import projection_kernel, tuning
from kernelgen.templates.package.mlp.matmul_kernels import project_few, project_tiles

SIZE, RANK, gpu, x = 4096, 128, GPUS[2], torch.empty(16, dtype=torch.bfloat16)


def depth(tile):
    sides = tile.get("BLOCK_M", 16) + tile["BLOCK_N"]
    return sides * tile["BLOCK_K"] * tile.get("SPLIT", 1) * tile["num_stages"]


with pretending(gpu, package, len) as launches:
    for rows, gated in ((16, False), (16, True), (2048, False), (2048, True)):
        found = tuning._rows_candidates(rows, SIZE, SIZE, gated, GPUS.index(gpu))
        for kernel, results in ((project_few, [x]), (project_tiles, [x, x])):
            own = [tile for tile in found if ("SPLIT" in tile) == (kernel is project_few)]
            for tile in sorted(own, key=depth)[-2:]:
                variant = {"K": SIZE, "ACTIVATION": "silu", "GAIN": 1.0, **tile}
                plan = projection_kernel.plan_for(kernel, (SIZE,), (RANK,), gated, **variant)
                plan.launch(1, (x, x, *results, x, x, *[None] * 6, x, x.float(), None, None), rows)
for launch in launches:
    print(gpu.shared_bytes - compiled_for(gpu, launch))
