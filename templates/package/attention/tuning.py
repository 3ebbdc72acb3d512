"""Launch settings by rule, as measured on Hopper. A program holds one token's heads."""

import triton

from .._support.card_table import tuned
from .._support.launch import processor_count


@tuned(lambda **_: [1, 2, 4, 8], near=["tokens"])
def warps(tokens: int, heads: int, size: int, backward: bool) -> int:
    elements = triton.next_power_of_2(heads) * triton.next_power_of_2(size)
    return min(16, max(1, elements // (256 if backward else 1024)))


def backward_programs(tokens: int, device: int) -> int:
    """For each of q, k and v. Each loops over tokens, and keeps a partial sum for the norm."""
    return min(tokens, 4 * processor_count(device))
