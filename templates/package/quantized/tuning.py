"""Launch settings for packed weights. They are fixed rules, which were measured on Hopper.

`n` counts the outputs of all the layers in a launch. Other cards get tiles that fit any of them.
"""

import math
from typing import Any, NamedTuple

import triton
from torch import Tensor

from .._support.backend import INTERPRETED, has_tensor_cores, nvidia_arch
from .._support.card_table import tuned
from .._support.launch import cdiv, is_hopper, processor_count, shared_bytes

Settings = dict[str, Any]

MOST_ROWS = 128  # with more, one unpacking and cuBLAS are faster
SHORT_MATMUL = 2**31  # in multiplications: it takes less time than the host needs for those two


class Kind(NamedTuple):
    """What the settings depend on, of a `Format`."""

    per_byte: int
    group: int  # of up to 128 inputs that share a scale
    table: bool


def streams(rows: int, n: int, x: Tensor) -> bool:
    """Whether `packed_rows` takes this matmul."""
    is_faster = rows <= MOST_ROWS or rows * n * x.shape[-1] <= SHORT_MATMUL
    return is_faster and x.element_size() == 2 and has_tensor_cores(x.get_device())


def _row_candidates(format: Kind, k: int, **_: Any) -> list[Settings]:
    span = 16 * format.per_byte
    return [
        {"SPAN": span, "BLOCK_N": block, "SPANS": 32 * warps, "num_warps": warps}
        for block in (2, 4, 8)
        for warps in (1, 2, 4, 8)
        if warps == 1 or 16 * warps * span < k
    ]


@tuned(_row_candidates, near=["n"])
def row_settings(format: Kind, n: int, k: int) -> Settings:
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


def _rows_candidates(
    format: Kind, rows: int, n: int, k: int, gated: bool, device: int
) -> list[Settings]:
    span = math.gcd(k, format.group)
    short, height = min(span, 64), 16 if rows <= 16 else 32
    found = [_rows_on_hopper(format, rows, n, k, gated, device)]
    for width in (16, 32, 64):
        found += [_tile(height, width, 4, short, stages) for stages in (3, 5)]
        found += [_tile(height, width, min(512 // span, 8), span, 3)]
    if rows > 32:
        found += [_tile(64, 64, 128 // span, span, stages, split=False) for stages in (2, 3)]

    def needed_bytes(tile: Settings) -> int:
        """The stages of x and of the packed weights, and one tile of those unpacked."""
        columns = tile["BLOCK_N"] * (1 + gated)
        stage = 2 * tile["BLOCK_M"] + columns // format.per_byte
        return tile["SPANS"] * tile["SPAN"] * (tile["STAGES"] * stage + 2 * columns)

    return [tile for tile in found if needed_bytes(tile) <= shared_bytes(device)]


@tuned(_rows_candidates, near=["rows", "n"])
def rows_settings(format: Kind, rows: int, n: int, k: int, gated: bool, device: int) -> Settings:
    span = math.gcd(k, format.group)
    if INTERPRETED:
        return _tile(32, 64, 4, span, 1, split=rows <= 32)
    if is_hopper(device):
        return _rows_on_hopper(format, rows, n, k, gated, device)
    return _tile(16 if rows <= 16 else 32, 32, 4, min(span, 64), 3 if nvidia_arch(device) else 2)


def _rows_on_hopper(format: Kind, rows: int, n: int, k: int, gated: bool, device: int) -> Settings:
    span = math.gcd(k, format.group)
    short = min(span, 64)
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
