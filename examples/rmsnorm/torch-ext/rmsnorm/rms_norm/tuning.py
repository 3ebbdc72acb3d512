"""Launch settings by rule, as measured on Hopper. A tile is some whole rows."""

import triton

from .._support.card_table import tuned
from .._support.launch import is_hopper, processor_count
from .._support.norm_candidates import backward_candidates, forward_candidates


@tuned(forward_candidates, near=["rows"])
def forward_settings(rows: int, width: int) -> dict[str, int]:
    return {**_tile(width, 2048), "num_warps": 4 if width <= 3072 else 8 if width <= 8192 else 16}


@tuned(backward_candidates, near=["rows"])
def backward_settings(rows: int, width: int, device: int) -> tuple[dict[str, int], int]:
    """The settings, and the most programs to launch. Each loops over tiles."""
    # Pipelining the loads of later rows needs more shared memory than other cards have.
    stages = 3 if is_hopper(device) and width <= 8192 else 1
    elements, warps, programs_per_sm = 8192, 8, 1
    if stages == 1 or 256 < width <= 2048:
        elements, warps, programs_per_sm = 2048, 4 if width <= 2048 else 16, 3
    settings = {**_tile(width, elements), "STAGES": stages, "num_warps": warps}
    return settings, programs_per_sm * processor_count(device)


def _tile(width: int, elements: int) -> dict[str, int]:
    cols = triton.next_power_of_2(width)
    return {"BLOCK_ROWS": max(1, elements // cols), "BLOCK_COLS": cols}
