"""Launch settings by rule, as measured on Hopper. A program holds one token's heads."""

import triton


def warps(heads: int, size: int) -> int:
    elements = triton.next_power_of_2(heads) * triton.next_power_of_2(size)
    return min(16, max(1, elements // 1024))
