"""Launch settings for the projection kernels, by rule, so that no first call has to autotune.

They were measured on Hopper. Other cards get the one-row kernel, and cuBLAS for more rows.
"""

from typing import Optional

import triton

from ..backend import INTERPRETED
from ..launch import cdiv, is_hopper, processor_count

MANY = {"BLOCK": 128, "BLOCK_K": 64, "BAND": 16, "num_warps": 8, "num_stages": 4}
# In a wider model the activation is a small share, and cuBLAS does more with the same power.
WIDEST = 3072


def row_settings(k: int, gated: bool) -> dict[str, int]:
    if INTERPRETED:  # which pays by the program
        return {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 16}
    if k <= 1024:
        return {"BLOCK_N": 2, "BLOCK_K": 512, "num_warps": 2}
    if not gated and 2048 < k <= 4096:
        return {"BLOCK_N": 1, "BLOCK_K": 4096, "num_warps": 8}
    if k % 2048 == 0:
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 8 if gated else 4}
    if gated:
        return {"BLOCK_N": 1, "BLOCK_K": 512, "num_warps": 2}
    return {"BLOCK_N": 2, "BLOCK_K": 1024, "num_warps": 4}


def few_settings(n: int, k: int, gated: bool, device: int) -> Optional[dict[str, int]]:
    """None where cuBLAS should take it."""
    if INTERPRETED:
        return {"BLOCK_N": 64, "BLOCK_K": 128 if gated else 32, "SPLIT": 1 if gated else 4}
    if not is_hopper(device) or k % 16:
        return None
    share = cdiv(n, processor_count(device))  # outputs a processor
    if gated:
        return {"BLOCK_N": 32, "BLOCK_K": 256, "SPLIT": 1, "num_stages": 5 if share <= 32 else 3}
    if share > 32:  # these programs each fill a processor, and a second wave doubles the time
        return None
    block = max(8, triton.next_power_of_2(share))
    return {"BLOCK_N": block, "BLOCK_K": 128, "SPLIT": 4, "num_stages": 5}


def fills_the_card(rows: int, n: int, k: int, device: int) -> bool:
    """Whether `MANY`'s tiles are mostly full, and keep every processor busy for two waves."""
    if not (INTERPRETED or is_hopper(device)) or n % 8 or k % 8 or rows < 512:
        return False
    if k > WIDEST:
        return False
    block, processors = MANY["BLOCK"], processor_count(device)
    waves = cdiv(cdiv(rows, block) * cdiv(n, block), processors)
    return waves >= 2 and rows * n >= 0.85 * waves * processors * block * block


def wants_halves(rows: int, k: int) -> bool:
    """Whether gate and up go to cuBLAS apart. Merged, at this size, it picks a slower kernel."""
    return k > WIDEST and rows >= 2048
