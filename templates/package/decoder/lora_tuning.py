"""Launch settings for a LoRA's kernels by rule, as measured on Hopper."""

from typing import Any

import triton

from .._support.card_table import every, tuned
from .._support.launch import is_hopper, processor_count, shared_bytes

OWN = 64  # the rows of one program of `shrink_many`, or the columns of `correlate_columns`


def are_few(rows: int, rank: int) -> bool:
    """Whether `shrink_few` is the faster, although it reads the rows once for each rank."""
    return rows == 1 or rows * rank <= 4096


def _few_candidates(rows: int, width: int, **_: Any) -> list[dict[str, int]]:
    cols = {min(most, triton.next_power_of_2(width)) for most in (1024, 4096)}
    found = every(BLOCK_M=(1, 4) if rows > 1 else [1], BLOCK_N=sorted(cols), num_warps=(4, 8))
    return [tile for tile in found if tile["BLOCK_M"] * tile["BLOCK_N"] <= 4096]


@tuned(_few_candidates, near=["rows", "ranks"])
def few_settings(rows: int, width: int, ranks: int) -> dict[str, int]:
    block = 1 if rows <= 16 else 4
    cols = min(4096 // block, triton.next_power_of_2(width))
    return {"BLOCK_M": block, "BLOCK_N": cols, "num_warps": 8 if cols * block >= 4096 else 4}


def expand_settings(has_tensor_cores: bool) -> dict[str, int]:
    return {"BLOCK_M": 64, "BLOCK_N": 128 if has_tensor_cores else 64, "num_warps": 4}


def _loop_candidates(
    ranks: int, is_masked: bool, has_tensor_cores: bool, device: int, **_: Any
) -> list[tuple[int, int]]:
    """A stage holds a tile in 16 bits, any mask of it, and one in float32 for the ranks."""
    most = shared_bytes(device) // (OWN * (2 + is_masked) + 4 * ranks) * has_tensor_cores
    found = (64, 2), (64, 4), (128, 2), (128, 3), (128, 4), (256, 3)
    return [(step, stages) for step, stages in found if step * stages <= most]


@tuned(_loop_candidates, near=["programs", "length"])
def loop_settings(
    kernel: str,
    programs: int,
    length: int,
    ranks: int,
    is_masked: bool,
    has_tensor_cores: bool,
    device: int,
) -> tuple[int, int]:
    """A loop's step and its stages, for tiles of so many `ranks`."""
    if not (has_tensor_cores and is_hopper(device)):
        return 64 if has_tensor_cores else 32, 2
    if is_masked or ranks > 32:  # longer steps would spill the registers
        return 128, 3
    # A program that has an SM to itself takes long steps, since nothing else hides its waits.
    return (256, 3) if programs <= processor_count(device) else (128, 4)
