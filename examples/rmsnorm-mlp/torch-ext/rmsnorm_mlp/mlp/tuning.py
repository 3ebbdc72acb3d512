"""Launch settings for the MLP's kernels. They are fixed rules, so no first call has to autotune.

They were measured on Hopper. Other cards get the one-row kernel, and cuBLAS for more rows, until
`kernelgen tune` has timed the candidates there.
"""

import functools
from collections.abc import Sequence
from typing import Any, Optional

import triton

from .._support.backend import INTERPRETED, has_tensor_cores, nvidia_arch
from .._support.card_table import every, tuned
from .._support.launch import cdiv, is_hopper, processor_count, shared_bytes
from .._support.projection import Projection

FEW_ROWS = 16  # that `project_few` takes
BATCH_ROWS = 64  # up to which a matmul only streams its weights, as for a batch of new tokens
MANY_ROWS = 1024  # with fewer, a matmul may take small tiles
MANY = {"BLOCK": 128, "BLOCK_K": 64, "BAND": 16, "num_warps": 8, "num_stages": 4}
MANY_BYTES = 225 * 1024  # of shared memory
# In a wider model, fusing the activation saves little, and cuBLAS is faster at the power limit.
WIDEST = 3072
SHORT_MATMUL = 2**35  # in multiplications: about 0.1 ms


def _activation_candidates(width: int, **_: Any) -> list[dict[str, int]]:
    cols = min(512, triton.next_power_of_2(width))
    return every(BLOCK_ROWS=(512 // cols, 2048 // cols), BLOCK_COLS=[cols], num_warps=(2, 4, 8))


@tuned(_activation_candidates, near=["rows"])
def activation_settings(rows: int, width: int, backward: bool) -> dict[str, int]:
    cols = min(512, triton.next_power_of_2(width))
    return {"BLOCK_ROWS": 2048 // cols, "BLOCK_COLS": cols, "num_warps": 4}


def _row_candidates(k: int, **_: Any) -> list[dict[str, int]]:
    """A thread takes at least 16 bytes of each weight row, and at most 32 values in all."""
    blocks = [block for block in (256, 512, 1024, 2048, 4096) if block < max(2 * k, 512)]
    return [
        tile
        for tile in every(BLOCK_N=(1, 2, 4), BLOCK_K=blocks, num_warps=(1, 2, 4, 8))
        if 256 <= tile["BLOCK_K"] // tile["num_warps"] <= 1024 // tile["BLOCK_N"]
    ]


@tuned(_row_candidates, near=["n", "k"])
def row_settings(n: int, k: int, gated: bool) -> dict[str, int]:
    if INTERPRETED:  # the interpreter's time grows with the number of programs
        return {"BLOCK_N": 64, "BLOCK_K": 256, "num_warps": 16}
    if k <= 1024:
        return {"BLOCK_N": 2, "BLOCK_K": 512, "num_warps": 2}
    if not gated and 2048 < k <= 4096:
        return {"BLOCK_N": 1 if n <= k else 2, "BLOCK_K": 4096, "num_warps": 8}
    if k % 2048 == 0:
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 8 if gated else 4}
    if gated:
        rows = 2 if k % 512 == 0 else 4
        return {"BLOCK_N": rows, "BLOCK_K": 1024 // rows, "num_warps": 1}
    if k > 4096:
        return {"BLOCK_N": 1, "BLOCK_K": 4096, "num_warps": 8}
    return {"BLOCK_N": 2, "BLOCK_K": 1024, "num_warps": 4}


def _rows_candidates(rows: int, n: int, k: int, gated: bool, device: int) -> list[dict[str, int]]:
    if not has_tensor_cores(device) or k % 16:
        return []
    parts, found = 1 + gated, []
    if rows <= FEW_ROWS:
        for depth, split in ((128, 4), (64, 4), (256, 1)):
            found += every(BLOCK_N=(8, 16, 32), BLOCK_K=[depth], SPLIT=[split], num_stages=(3, 5))
    if n % 16 == 0 and min(n, k) >= 128 and max(rows, k) * max(n * parts, k) < 2**30:
        found += [tile for tile in _tile_candidates(rows, parts) if k % tile["BLOCK_K"] == 0]

    def pipeline_bytes(tile: dict[str, int]) -> int:
        depth, is_few = tile["BLOCK_K"] * tile.get("SPLIT", 1), "SPLIT" in tile
        stage = 2 * depth * (tile.get("BLOCK_M", FEW_ROWS) + parts * tile["BLOCK_N"])
        return stage * (tile["num_stages"] - is_few)

    return [tile for tile in found if pipeline_bytes(tile) <= shared_bytes(device)]


def _tile_candidates(rows: int, parts: int) -> list[dict[str, int]]:
    narrow, middle, wide, widest = (columns // parts for columns in (32, 64, 128, 256))
    found = every(BLOCK_M=[64], BLOCK_N=(middle, wide), BLOCK_K=(64, 128), num_stages=(3, 4))
    if rows <= 2 * BATCH_ROWS:
        found += every(BLOCK_M=[32], BLOCK_N=(narrow, middle), BLOCK_K=[128], num_stages=(3, 4, 6))
        found += every(BLOCK_M=[64], BLOCK_N=[narrow], BLOCK_K=[128], num_stages=(4, 8))
        found += every(BLOCK_M=[64], BLOCK_N=[middle], BLOCK_K=[128], num_stages=[6])
    if rows > BATCH_ROWS:
        large: Any = {"BLOCK_M": [128], "BLOCK_K": (32, 64), "num_stages": [3], "OVERLAP": [False]}
        found += every(BLOCK_N=[wide], num_warps=(4, 8), **large)
        found += every(BLOCK_N=[widest], num_warps=[8], **large)
    return found


@tuned(_rows_candidates, near=["rows", "n", "k"])
def rows_settings(rows: int, n: int, k: int, gated: bool, device: int) -> Optional[dict[str, int]]:
    """For 16 bits. Settings with a `SPLIT` are `project_few`'s, and None leaves it to cuBLAS."""
    few = few_settings(n, k, gated, device) if rows <= FEW_ROWS else None
    return few or tile_settings(rows, n, k, gated, device)


def few_settings(n: int, k: int, gated: bool, device: int) -> Optional[dict[str, int]]:
    """Settings for up to 16 rows, or None where another kernel is faster."""
    if INTERPRETED:
        return {"BLOCK_N": 64, "BLOCK_K": 128 if gated else 32, "SPLIT": 1 if gated else 4}
    if not is_hopper(device) or k % 16:
        return None
    share = cdiv(n, processor_count(device))  # outputs for each SM
    if gated:
        return {"BLOCK_N": 32, "BLOCK_K": 256, "SPLIT": 1, "num_stages": 5 if share <= 32 else 3}
    if share > 32:  # each program fills an SM, so a second wave would double the time
        return None
    block = max(8, triton.next_power_of_2(share))
    return {"BLOCK_N": block, "BLOCK_K": 128, "SPLIT": 4, "num_stages": 5}


def tile_settings(rows: int, n: int, k: int, gated: bool, device: int) -> Optional[dict[str, int]]:
    """Settings for a matmul that is shorter than a call of cuBLAS takes the host. Else None."""
    if not (INTERPRETED or is_hopper(device)) or n % 16 or k % 64 or min(n, k) < 128:
        return None
    columns, processors = n * (1 + gated), processor_count(device)
    if rows <= BATCH_ROWS and k % 128 == 0 and columns * k < 2**31:
        return _streaming_settings(columns, k, gated, processors)
    if rows < MANY_ROWS and k > 4096:  # cuBLAS is faster for such long sums
        return None
    waves = cdiv(cdiv(rows, 128) * cdiv(columns, 256), processors)
    is_full = rows * columns >= 0.85 * waves * processors * 128 * 256
    # A gated matmul also saves the activation's launch, so it may be twice as long.
    if rows * n * k > (SHORT_MATMUL if is_full else SHORT_MATMUL // 4 // (1 + gated)):
        return None
    small_waves = cdiv(cdiv(rows, 64) * cdiv(columns, 64), processors)
    if rows < MANY_ROWS and small_waves <= 3:  # an SM holds three small tiles, or one deep one
        depth = 128 if small_waves == 1 and k % 128 == 0 else 64
        return {"BLOCK_M": 64, "BLOCK_N": 64 // (1 + gated), "BLOCK_K": depth, "num_stages": 4}
    block = (256 if is_full else 128) // (1 + gated)
    tile = {"BLOCK_M": 128, "BLOCK_N": block, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
    return {**tile, "OVERLAP": False}  # which makes a long prefill slower


def _streaming_settings(
    columns: int, k: int, gated: bool, processors: int
) -> Optional[dict[str, int]]:
    """One row of tiles, as narrow as it takes to give each SM some weights to read."""
    if INTERPRETED or columns > 128 * processors:
        block, stages = 128, 4
    elif columns > 32 * processors:
        block, stages = 64, 6 if columns <= 64 * processors else 3
    else:
        block, stages = 32, 8 if k >= 4096 else 4
    if k > 4096 and cdiv(columns, block) < 0.7 * processors:  # cuBLAS splits the sum among SMs
        return None
    return {"BLOCK_M": 64, "BLOCK_N": block // (1 + gated), "BLOCK_K": 128, "num_stages": stages}


def _many_candidates(rows: int, n: int, k: int, device: int) -> list[bool]:
    """Its launch takes the host long, which a smaller matmul wouldn't hide."""
    can_run = nvidia_arch(device) >= 90 and shared_bytes(device) >= MANY_BYTES
    return [True] if can_run and _has_full_waves(rows, n, k, device) else []


@functools.lru_cache(maxsize=4096)
@tuned(_many_candidates, near=["rows"])
def fills_the_card(rows: int, n: int, k: int, device: int) -> bool:
    """Whether `project_many` takes this gated matmul."""
    return (INTERPRETED or is_hopper(device)) and _has_full_waves(rows, n, k, device)


def _has_full_waves(rows: int, n: int, k: int, device: int) -> bool:
    """Whether `MANY`'s tiles are mostly full, and keep every SM busy for two waves."""
    if n % 8 or k % 8 or rows < 512 or k > WIDEST:
        return False
    block, processors = MANY["BLOCK"], processor_count(device)
    waves = cdiv(cdiv(rows, block) * cdiv(n, block), processors)
    return waves >= 2 and rows * n >= 0.85 * waves * processors * block * block


def wants_halves(rows: int, k: int) -> bool:
    """Whether to run gate and up as two matmuls. For one this large, cuBLAS is slower."""
    return k > WIDEST and rows >= 2048


def wants_one_matmul(rows: int, elements: int, layers: Sequence[Projection]) -> bool:
    """Whether to concatenate several layers' weights first. For small ones, launches cost more."""
    if layers[0].packing:  # they are copied anyway, so only the memory counts
        return elements <= 2**26
    return rows >= MANY_ROWS and elements <= (len(layers) - 1) * 2**23
