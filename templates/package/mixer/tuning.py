"""Launch settings for the mixers' kernels by rule, as measured on Hopper."""

from typing import Any

import triton

from .._support.backend import INTERPRETED
from .._support.card_table import every, tuned
from .._support.launch import is_hopper
from .._support.tiling import Tuning

NORM_FORWARD = Tuning(2048, 4)
NORM_BACKWARD = Tuning(4096, 8, programs_per_sm=1, stages=3)
GATES = Tuning(512, 4)
WINDOW_COLS = 4096 if INTERPRETED else 256  # the channels of one program, for one token


def _convolution_candidates(width: int, **_: Any) -> list[dict[str, int]]:
    cols = min(triton.next_power_of_2(width), 128)
    return every(LANES=[2], TURNS=(16, 32, 64), BLOCK_COLS=[cols], num_warps=[2], STAGES=(1, 2, 3))


@tuned(_convolution_candidates, near=["rows"])
def convolution_settings(rows: int, width: int, backward: bool, device: int) -> dict[str, int]:
    """A tile's rows are `LANES` places in the sequence, and each moves on `TURNS` times."""
    cols = triton.next_power_of_2(width)
    if INTERPRETED:  # its time grows with the number of programs and turns
        return {"LANES": 16, "TURNS": 2, "BLOCK_COLS": min(cols, 2048), "STAGES": 1}
    turns, stages = (64, 3) if backward else (16, 2)
    tile = {"LANES": 2, "TURNS": turns, "BLOCK_COLS": min(cols, 128), "num_warps": 2}
    return {**tile, "STAGES": stages if is_hopper(device) else 1}


def step_settings(divided: int, whole: int) -> dict[str, int]:
    """A head's state is `divided` by `whole`. One tile size serves batches of 1 to 128."""
    whole, elements = triton.next_power_of_2(whole), 2**14 if INTERPRETED else 4096
    block = max(1, min(triton.next_power_of_2(divided), elements // whole))
    return {"BLOCK": block, "WHOLE": whole, "num_warps": 4}
