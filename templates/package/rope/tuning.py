"""Launch settings by rule, as measured on Hopper. A program holds one token's heads."""

import triton

from .._support.card_table import tuned


@tuned(lambda **_: [1, 2, 4, 8], near=["tokens"])
def warps(tokens: int, heads: int, size: int, backward: bool) -> int:
    elements = triton.next_power_of_2(heads) * triton.next_power_of_2(size)
    return min(16, max(1, elements // 1024))
