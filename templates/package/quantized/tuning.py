"""Launch settings for packed weights. They are fixed rules, which were measured on Hopper."""

import math
from typing import Any

import triton
from torch import Tensor

from .._support.backend import INTERPRETED, has_tensor_cores

MOST_ROWS = 128


def streams(rows: int, x: Tensor) -> bool:
    return rows <= MOST_ROWS and x.element_size() == 2 and has_tensor_cores(x.get_device())


def row_settings(format: Any, n: int, k: int, gated: bool, device: int) -> dict[str, int]:
    span = 16 * format.per_byte
    if INTERPRETED:
        return {"SPAN": span, "BLOCK_N": 64, "SPANS": 32}
    warps = min(2 if gated else 8, triton.next_power_of_2(-(k // -span // 32)))
    if gated and format.per_byte == 1:
        warps = 4
    block = 8 if not gated and n > k and format.per_byte == 2 else 4
    return {"SPAN": span, "BLOCK_N": block, "SPANS": 32 * warps, "num_warps": warps}


def rows_settings(
    format: Any, rows: int, n: int, k: int, gated: bool, device: int
) -> dict[str, int]:
    span = math.gcd(k, format.group, 128)
    if INTERPRETED:
        return {"SPAN": span, "BLOCK_M": 32, "BLOCK_N": 64, "SPANS": 2, "STAGES": 1}
    warps = 4 if gated else 512 // span
    tile = {
        "BLOCK_M": 16 if rows <= 16 else 32,
        "BLOCK_N": 16 if rows <= 16 else 32,
        "STAGES": 3 if n > 4096 else 5,
    }
    return {"SPAN": span, "SPANS": warps, "num_warps": warps, **tile, "OPT": 4}


def unpack_settings(format: Any, k: int) -> dict[str, int]:
    return {"SPAN": 16 * format.per_byte, "BLOCK_N": 64 if INTERPRETED else 4, "SPANS": 32}
