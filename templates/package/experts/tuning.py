"""Launch settings by rule, so that no first call has to autotune.

They were measured on Hopper. Other cards, and float32, get small tiles that fit anywhere.
`resident` is the number of programs of a persistent kernel, which share out the tiles.
"""

import math
from typing import Any

import torch
import triton

from .._support.backend import INTERPRETED
from .._support.launch import is_hopper, processor_count
from .._support.projection import Projection

Settings = dict[str, Any]

SORT_STEP, SORT_PROGRAMS = 128, 128  # the slots that a program ranks at once; the most programs

_MOVING = {  # rows and columns
    "sum_slots": (1, 1024),
    "gather_rows": (4, 1024),
    "gate_backward": (4, 256),
    "sum_expert_rows": (64, 64),
}


def streams(index: torch.Tensor, up: Projection, down: Projection) -> bool:
    """Whether so few slots share an expert that sorting them costs more than it saves."""
    tokens, top_k = index.shape
    are_few = tokens == 1 or (tokens <= 4 and 4 * tokens * top_k <= len(up.weight))
    return are_few and up.weight.stride(2) == down.weight.stride(2) == 1


def block_rows(slots: int, experts: int, dtype: torch.dtype) -> int:
    """Enough rows that most experts need one block, and so read their weights once."""
    mean = slots / experts
    block = 16 if mean <= 8 else 32 if mean <= 20 else 64 if mean <= 48 else 128
    return block if dtype.itemsize == 2 or INTERPRETED else min(block, 64)


def stream_up_settings(k: int) -> Settings:
    if INTERPRETED:  # the interpreter's time grows with the number of programs
        return {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 16}
    if k % 2048 == 0:
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 4}
    return {"BLOCK_N": 2, "BLOCK_K": min(1024, triton.next_power_of_2(k)), "num_warps": 4}


def stream_down_settings(k: int, choices: int) -> Settings:
    if INTERPRETED:
        return {"BLOCK_N": 64, "BLOCK_K": max(256 // choices, 8), "num_warps": 16}
    block = max(min(k & -k, 2048 // choices), 128)  # a block that divides k needs no mask
    return {"BLOCK_N": 1, "BLOCK_K": block, "num_warps": 8 if block * choices >= 2048 else 4}


def rows_settings(
    block: int, gathers: bool, describable: bool, dtype: torch.dtype, device: int
) -> Settings:
    plain = {**_common(dtype), "X_TILES": False, "WEIGHT_TILES": False}
    if not _is_tuned(dtype, device):
        return {**plain, **_small_tiles(dtype), "num_warps": 8 if block == 128 else 4}
    if block <= 32:  # bound by reading the weights
        return {**plain, "BLOCK_N": 64, "BLOCK_K": 128, "num_stages": 5 if block == 16 else 3}
    if block == 64:
        return {**plain, "BLOCK_N": 128, "BLOCK_K": 64, "num_stages": 4}
    tile = {**plain, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}
    if describable:
        tile.update(WEIGHT_TILES=True, X_TILES=not gathers, resident=processor_count(device))
    return tile


def fp8_rows_settings(block: int, group: int, dtype: torch.dtype, device: int) -> Settings:
    """A step takes no more than `group` inputs, which share a scale."""
    tile = rows_settings(block, True, False, dtype, device)
    if block == 128 and _is_tuned(dtype, device):  # two programs share an SM, as one unpacks
        tile.update(BLOCK_N=128, num_warps=4, num_stages=3)
    return {**tile, "BLOCK_K": math.gcd(tile["BLOCK_K"], group)}


def outer_settings(block: int, m: int, n: int, dtype: torch.dtype, device: int) -> Settings:
    plain = {**_common(dtype), "TILES": False}
    if not _is_tuned(dtype, device):
        small = _small_tiles(dtype)
        return {**plain, **small, "BLOCK_M": small["BLOCK_N"], "BLOCK_K": 32}
    if m % 8 or n % 8:
        return {**plain, "BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32}
    # A step that passed the padding would read the next expert's rows.
    tile = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": min(block, 32), "num_warps": 8}
    return {**plain, **tile, "TILES": True, "num_stages": 6, "resident": processor_count(device)}


def moving_settings(kernel: str, width: int) -> Settings:
    """A kernel over sorted rows takes at most 16, so that they divide every block."""
    rows, columns = _MOVING[kernel]
    if INTERPRETED:
        rows, columns = 64 if kernel.startswith("sum") else 16, 256
    columns = min(columns, triton.next_power_of_2(width))
    return {"BLOCK_ROWS": rows, "BLOCK_COLS": columns, "num_warps": 16 if INTERPRETED else 4}


def _is_tuned(dtype: torch.dtype, device: int) -> bool:
    return dtype.itemsize == 2 and (INTERPRETED or is_hopper(device))


def _small_tiles(dtype: torch.dtype) -> Settings:
    """They fit the 64 KiB of shared memory that every card has."""
    if INTERPRETED:
        return {"BLOCK_N": 128, "BLOCK_K": 64, "num_stages": 1}
    if dtype.itemsize == 2:
        return {"BLOCK_N": 128, "BLOCK_K": 32, "num_stages": 3}
    return {"BLOCK_N": 64, "BLOCK_K": 32, "num_stages": 2}


def _common(dtype: torch.dtype) -> Settings:
    # Three TF32 products are as exact as one in float32, and faster. Only NVIDIA has them.
    splits = dtype == torch.float32 and not (INTERPRETED or torch.version.hip)
    return {"PRECISION": "tf32x3" if splits else "ieee", "BAND": 8}
