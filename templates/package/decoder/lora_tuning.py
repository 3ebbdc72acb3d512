"""Launch settings for a LoRA's kernels by rule, as measured on Hopper."""

import triton

from .._support.launch import is_hopper, processor_count

FEW_ROWS = 64  # that `shrink_few` takes


def few_settings(rows: int, width: int) -> dict[str, int]:
    block = 1 if rows <= 8 else 4
    cols = min(4096 // block, triton.next_power_of_2(width))
    return {"BLOCK_M": block, "BLOCK_N": cols, "num_warps": 8 if cols * block >= 4096 else 4}


def expand_settings(itemsize: int) -> dict[str, int]:
    return {"BLOCK_M": 64, "BLOCK_N": 256 // itemsize, "num_warps": 4}


def shrink_settings(rows: int, ranks: int, itemsize: int, device: int) -> dict[str, int]:
    """`rows` counts each row once for every program that reads it. `ranks` are those of a tile."""
    own, step, stages = _loop(rows, ranks, itemsize, device)
    return {"BLOCK_M": own, "BLOCK_N": step, "num_warps": 4, "num_stages": stages}


def correlate_settings(columns: int, ranks: int, itemsize: int, device: int) -> dict[str, int]:
    own, step, stages = _loop(columns, ranks, itemsize, device)
    return {"BLOCK_M": step, "BLOCK_N": own, "num_warps": 4, "num_stages": stages}


def _loop(lines: int, ranks: int, itemsize: int, device: int) -> tuple[int, int, int]:
    """The rows or columns that a program owns, its loop's step, and the stages of that."""
    own = next((n for n in (64, 32) if lines >= 0.9 * n * processor_count(device)), 16)
    if itemsize == 4 or not is_hopper(device):
        return own, 32 if itemsize == 4 else 64, 2
    return own, min(8192 // own, 4096 // ranks), 4
