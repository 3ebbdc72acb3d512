"""Launch settings by rule, so that no first call has to autotune.

They were measured on Hopper. Other cards, and float32, get small tiles that fit anywhere.
`resident` is the number of programs of a persistent kernel, which share out the tiles.
"""

import math
from typing import Any, NamedTuple

import torch
import triton

from .._support.backend import INTERPRETED, nvidia_arch
from .._support.card_table import every, tuned
from .._support.launch import is_hopper, processor_count, shared_bytes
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


def _stream_candidates(k: int, choices: int = 1, **_: Any) -> list[Settings]:
    """A thread takes 8 to 32 values."""
    blocks = [block for block in (128, 256, 512, 1024, 2048) if block < 2 * k]
    return [
        tile
        for tile in every(BLOCK_N=(1, 2, 4), BLOCK_K=blocks[-3:], num_warps=(2, 4, 8))
        if 256 <= tile["BLOCK_N"] * tile["BLOCK_K"] * choices // tile["num_warps"] <= 1024
    ]


@tuned(_stream_candidates, near=["outputs"])
def stream_up_settings(outputs: int, k: int) -> Settings:
    """`outputs` counts those of all the slots, here and below."""
    if INTERPRETED:  # the interpreter's time grows with the number of programs
        return {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 16}
    if k % 2048 == 0:
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 4}
    return {"BLOCK_N": 2, "BLOCK_K": min(1024, triton.next_power_of_2(k)), "num_warps": 4}


@tuned(_stream_candidates, near=["outputs"])
def stream_down_settings(outputs: int, k: int, choices: int) -> Settings:
    if INTERPRETED:
        return {"BLOCK_N": 64, "BLOCK_K": max(256 // choices, 8), "num_warps": 16}
    block = max(min(k & -k, 2048 // choices), 128)  # a block that divides k needs no mask
    return {"BLOCK_N": 1, "BLOCK_K": block, "num_warps": 8 if block * choices >= 2048 else 4}


class Matmul(NamedTuple):
    """What the settings of `multiply_rows` depend on, beside its number of rows."""

    n: int
    k: int
    block: int
    gathers: bool
    describable: bool
    dtype: torch.dtype


def _rows_candidates(matmul: Matmul, device: int, group: int = 0, **_: Any) -> list[Settings]:
    block, gathers, describable, dtype = matmul[2:]
    if dtype.itemsize != 2:
        return []
    if block <= 32:
        tiles = every(BLOCK_N=(32, 64, 128), BLOCK_K=(64, 128), num_stages=(3, 5))
    else:
        tiles = every(BLOCK_N=[128], BLOCK_K=(32, 64), num_warps=(4, 8), num_stages=(3, 4))
        tiles += every(BLOCK_N=[256], BLOCK_K=(32, 64), num_warps=[8], num_stages=(3, 4))
    found = [{**_common(dtype), "X_TILES": False, "WEIGHT_TILES": False, **tile} for tile in tiles]
    if block == 128 and describable and not group and nvidia_arch(device) >= 90:
        copied = {"WEIGHT_TILES": True, "X_TILES": not gathers, "resident": processor_count(device)}
        found += [{**tile, **copied} for tile in found if tile["BLOCK_K"] == 64]
    return [t for t in found if group % t["BLOCK_K"] == 0 and _fits(t, block, 2**15, device)]


@tuned(_rows_candidates, near=["rows"])
def rows_settings(rows: int, matmul: Matmul, device: int) -> Settings:
    return _rows_tile(*matmul[2:], device)


def _rows_tile(
    block: int, gathers: bool, describable: bool, dtype: torch.dtype, device: int
) -> Settings:
    plain = {**_common(dtype), "X_TILES": False, "WEIGHT_TILES": False}
    if not _takes_large_tiles(dtype, device):
        return {**plain, **_small_tiles(dtype), "num_warps": 8 if block == 128 else 4}
    if block <= 32:  # bound by reading the weights
        return {**plain, "BLOCK_N": 64, "BLOCK_K": 128, "num_stages": 5 if block == 16 else 3}
    if block == 64:
        return {**plain, "BLOCK_N": 128, "BLOCK_K": 64, "num_stages": 4}
    tile = {**plain, "BLOCK_N": 256, "BLOCK_K": 64, "num_warps": 8, "num_stages": 4}
    if describable:
        tile.update(WEIGHT_TILES=True, X_TILES=not gathers, resident=processor_count(device))
    return tile


@tuned(_rows_candidates, near=["rows"])
def fp8_rows_settings(rows: int, matmul: Matmul, group: int, device: int) -> Settings:
    """A step takes no more than `group` inputs, which share a scale."""
    block, dtype = matmul.block, matmul.dtype
    tile = _rows_tile(block, True, False, dtype, device)
    if block == 128 and _takes_large_tiles(
        dtype, device
    ):  # two programs share an SM, as one unpacks
        tile.update(BLOCK_N=128, num_warps=4, num_stages=3)
    return {**tile, "BLOCK_K": math.gcd(tile["BLOCK_K"], group)}


def _outer_candidates(
    block: int, m: int, n: int, dtype: torch.dtype, device: int, **_: Any
) -> list[Settings]:
    if dtype.itemsize != 2:
        return []
    tiles = every(BLOCK_N=[128], BLOCK_K=(32, 64), num_warps=(4, 8), num_stages=(3, 4))
    tiles += every(BLOCK_N=[256], BLOCK_K=[32], num_warps=[8], num_stages=(3, 6))
    found = [{**_common(dtype), "TILES": False, "BLOCK_M": 128, **tile} for tile in tiles]
    if m % 8 == n % 8 == 0 and nvidia_arch(device) >= 90:
        copied = {"TILES": True, "BLOCK_K": min(block, 32), "resident": processor_count(device)}
        found += [{**tile, **copied} for tile in found]
    return [tile for tile in found if _fits(tile, 128, 256 * tile["BLOCK_N"], device)]


@tuned(_outer_candidates, near=["rows"])
def outer_settings(
    rows: int, block: int, m: int, n: int, dtype: torch.dtype, device: int
) -> Settings:
    plain = {**_common(dtype), "TILES": False}
    if not _takes_large_tiles(dtype, device):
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


def _fits(tile: Settings, height: int, stored: int, device: int) -> bool:
    """In 16 bits. A persistent kernel holds `stored` bytes of its result beside the pipeline."""
    pipeline = 2 * tile["num_stages"] * tile["BLOCK_K"] * (height + tile["BLOCK_N"])
    return pipeline + stored * ("resident" in tile) <= shared_bytes(device)


def _takes_large_tiles(dtype: torch.dtype, device: int) -> bool:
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
