"""Launch settings for packed weights. They are fixed rules, which were measured on Hopper.

`n` counts the outputs of all the layers in a launch. Other cards get tiles that fit any of them.
"""

import math
from typing import Any

import triton
from torch import Tensor

from .._support.backend import INTERPRETED, has_tensor_cores, nvidia_arch
from .._support.launch import cdiv, is_hopper, processor_count

Settings = dict[str, Any]

MOST_ROWS = 128  # with more, one unpacking and cuBLAS are faster
SHORT_MATMUL = 2**31  # in multiplications: it takes less time than the host needs for those two


def streams(rows: int, n: int, x: Tensor) -> bool:
    """Whether `packed_rows` takes this matmul."""
    is_faster = rows <= MOST_ROWS or rows * n * x.shape[-1] <= SHORT_MATMUL
    return is_faster and x.element_size() == 2 and has_tensor_cores(x.get_device())


def row_settings(format: Any, n: int, k: int) -> Settings:
    """A span is the 16 bytes that a thread loads at once."""
    span, block, warps = 16 * format.per_byte, 4, 8
    if INTERPRETED:  # the interpreter's time grows with the number of programs
        return {"SPAN": span, "BLOCK_N": 64, "SPANS": 32}
    if n >= 8192:  # there are programs enough, and a long loop has fewer sums across threads
        warps = 1 if k % (64 * span) else 2
    elif n > 4096 and n * k > 2**24 and format.per_byte == 2:
        block, warps = 8, 4
    warps = min(warps, triton.next_power_of_2(cdiv(k, 32 * span)))
    return {"SPAN": span, "BLOCK_N": block, "SPANS": 32 * warps, "num_warps": warps}


def slot_settings(k: int, is_up: bool) -> Settings:
    """For FP8 experts."""
    if INTERPRETED:
        return {"SPAN": 16, "BLOCK_N": 64, "SPANS": 32}
    warps = min(4, triton.next_power_of_2(cdiv(k, 512)))
    return {"SPAN": 16, "BLOCK_N": 2 if is_up else 4, "SPANS": 32 * warps, "num_warps": warps}


def rows_settings(format: Any, rows: int, n: int, k: int, gated: bool, device: int) -> Settings:
    span = math.gcd(k, format.group, 128)
    short = min(span, 64)
    if INTERPRETED:
        return _tile(32, 64, 4, span, 1, split=rows <= 32)
    if not is_hopper(device):
        return _tile(16 if rows <= 16 else 32, 32, 4, short, 3 if nvidia_arch(device) else 2)
    n, processors = n // (1 + gated), processor_count(device)
    height = min(max(8, triton.next_power_of_2(rows)), 128)
    fills_the_card = cdiv(n, 64) * cdiv(rows, height) >= 1.3 * processors  # with wide tiles
    if rows > 32 and fills_the_card:
        return _tile(height, 64, 128 // span, span, 3, split=False)
    spans = min(512 // span, 8)
    if rows > 16:  # the fewer tiles an SM has, the deeper each may be
        each = 3 if gated else cdiv(cdiv(n, 32) * cdiv(rows, 32), processors)
        if each == 1:
            return _tile(32, 32, spans, span, 4) if span == 128 else _tile(32, 16, spans, span, 3)
        return _tile(64 if each > 3 and rows > 32 else 32, 32, 4, short, 5 if each == 2 else 3)
    is_deep = cdiv(n, 16) <= 2 * processors and not gated
    if not format.table:
        return _tile(height, 16, spans, span, 5 if is_deep else 3)
    # A table's shuffles compete with the reading of x, which a wide tile does less of.
    if fills_the_card:
        return _tile(16, 64, 4, short, 3)
    return _tile(16, 16, 16 if is_deep and k % 1024 == 0 else 8, short, 3)


def _tile(m: int, n: int, spans: int, span: int, stages: int, split: bool = True) -> Settings:
    sizes = {"BLOCK_M": m, "BLOCK_N": n, "SPANS": spans, "SPAN": span}
    return {**sizes, "STAGES": stages, "SPLIT": split}


def unpack_settings(format: Any) -> Settings:
    return {"SPAN": 16 * format.per_byte, "BLOCK_N": 64 if INTERPRETED else 4, "SPANS": 32}
