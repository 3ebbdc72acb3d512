"""Launch settings for the mixers' kernels by rule, as measured on Hopper."""

import triton

from .._support.backend import INTERPRETED
from .._support.launch import is_hopper, processor_count
from .._support.tiling import Tuning

NORM_FORWARD = Tuning(2048, 4)
NORM_BACKWARD = Tuning(2048, 8, programs_per_sm=2, stages=3)
GATES = Tuning(512, 4)
WINDOW_COLS = 4096 if INTERPRETED else 256  # the channels of one program, for one token


def convolution_settings(width: int, backward: bool, device: int) -> dict[str, int]:
    """A tile's rows are `LANES` places in the sequence, and each moves on `TURNS` times."""
    cols = triton.next_power_of_2(width)
    if INTERPRETED:  # its time grows with the number of programs and turns
        return {"LANES": 16, "TURNS": 2, "BLOCK_COLS": min(cols, 2048), "STAGES": 1}
    stages = 4 if is_hopper(device) else 1
    turns, most = (32, 128) if backward else (16, 256)
    return {"LANES": 4, "TURNS": turns, "BLOCK_COLS": min(cols, most), "STAGES": stages}


def step_settings(heads: int, divided: int, whole: int, device: int) -> dict[str, int]:
    """A head's state is `divided` by `whole`. `heads` counts those of the whole batch."""
    whole = triton.next_power_of_2(whole)
    elements = 2**14 if INTERPRETED else 2048 if heads < processor_count(device) else 4096
    block = max(1, min(triton.next_power_of_2(divided), elements // whole))
    return {"BLOCK": block, "WHOLE": whole, "num_warps": 4}
