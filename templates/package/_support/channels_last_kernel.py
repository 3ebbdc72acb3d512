"""From [batch, channels, positions] in memory to [batch, positions, channels]."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch, cdiv, take_turn

ELEMENTS, MOST_CHANNELS = 4096, 64  # of a tile


@triton.jit
def move_channels_last(
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    positions: tl.int64,
    CHANNELS: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    across, down = tl.cdiv(CHANNELS, BLOCK_CHANNELS), tl.cdiv(positions, BLOCK_POSITIONS)
    program = tl.program_id(0).to(tl.int64)
    channel = program % across * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    position = program // across % down * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)[:, None]
    start = program // across // down * positions * CHANNELS
    mask = (position < positions) & (channel < CHANNELS)
    x = tl.load(x_ptr + start + channel * positions + position, mask)
    tl.store(output_ptr + start + position * CHANNELS + channel, x, mask)


@functools.cache
def _launch(channels: int) -> Launch:
    block = min(triton.next_power_of_2(channels), MOST_CHANNELS)
    tile = {"BLOCK_POSITIONS": ELEMENTS // block, "BLOCK_CHANNELS": block}
    return Launch(move_channels_last, CHANNELS=channels, **tile, num_warps=4)


def transpose(x: Tensor, output: Tensor) -> None:
    batch, channels = x.shape[:2]
    launch, positions = _launch(channels), x.numel() // (batch * channels)
    across = cdiv(channels, launch.settings["BLOCK_CHANNELS"])
    down = cdiv(positions, launch.settings["BLOCK_POSITIONS"])
    launch(batch * down * across, (x, output), positions)
