"""What `kernelgen tune` tries for a norm, whose tile is some whole rows."""

from typing import Any

import triton

from .launch import processor_count, shared_bytes


def forward_candidates(width: int, **_: Any) -> list[dict[str, int]]:
    return _tiles(width, (256, 2048, 4096))


def backward_candidates(width: int, device: int, **_: Any) -> list[tuple[dict[str, int], int]]:
    """A stage may hold three tiles in float32."""
    return [
        ({**tile, "STAGES": stages}, programs_per_sm * processor_count(device))
        for tile in _tiles(width, (2048, 8192))
        for stages, programs_per_sm in ((1, 3), (3, 1), (3, 3))
        if (stages - 1) * 12 * tile["BLOCK_ROWS"] * tile["BLOCK_COLS"] <= shared_bytes(device)
    ]


def _tiles(width: int, sizes: tuple[int, ...]) -> list[dict[str, int]]:
    cols = triton.next_power_of_2(width)
    return [
        {"BLOCK_ROWS": elements // cols, "BLOCK_COLS": cols, "num_warps": warps}
        for elements in sorted({max(size, cols) for size in sizes})
        for warps in (1, 2, 4, 8, 16)
        if 8 <= elements // (32 * warps) <= 32
    ]
