"""Launch settings for the projection kernels, by rule, so that no first call has to autotune."""

from typing import Any, Optional

import triton

from ..backend import INTERPRETED
from ..launch import is_hopper


def band(rows: int) -> str:
    return "few" if rows <= 16 else "some" if rows < 512 else "many"


def row_settings(n: int, k: int, gated: bool, device: int) -> dict[str, Any]:
    if INTERPRETED:  # which pays by the program
        return {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 16, "PREFETCH": 0}
    cols = min(1024, triton.next_power_of_2(k))
    return {"BLOCK_N": 4, "BLOCK_K": cols, "num_warps": 4, "PREFETCH": 0}


def tile_settings(band: str, n: int, k: int, gated: bool, device: int) -> Optional[dict[str, Any]]:
    """None where cuBLAS is faster, or where these kernels haven't been measured against it."""
    if not (INTERPRETED or is_hopper(device)) or band == "some" or k % 16:
        return None
    if band == "few" and not INTERPRETED:
        return _tile(16, 16, 256, warps=4, stages=4, device=device)
    if band == "few":
        return _tile(16, 128, 128, warps=4, stages=2, device=device)
    return _tile(128, 128, 64, warps=8, stages=4, device=device) if gated and k <= 2048 else None


def _tile(m: int, n: int, k: int, *, warps: int, stages: int, device: int) -> dict[str, Any]:
    blocks = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}
    return {**blocks, "num_warps": warps, "num_stages": stages, "PREFETCH": 0}
