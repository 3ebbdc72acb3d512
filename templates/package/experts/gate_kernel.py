"""The step between an expert's two projections, as device functions.

A gate takes float32 tiles, and gives its value and its slopes along `gate` and `up`. The compiler
drops the slopes where they are unused. `SETTINGS` is an activation's name, or a gate's numbers.
"""

import triton
import triton.language as tl

from ..mlp.activation_kernel import value_and_slope


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, SETTINGS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    value, slope = value_and_slope(gate, SETTINGS)
    return value * up, slope * up, value


@triton.jit
def ungated(
    gate: tl.tensor, up: tl.tensor, SETTINGS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    value, slope = value_and_slope(gate, SETTINGS)
    return value, slope, slope


@triton.jit
def within(offsets: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A mask that the compiler removes when the blocks come out even."""
    return (offsets < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def strided(index: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """An offset inside one expert's matrix, in 64 bits only if the matrix needs them."""
    if SIZE * STRIDE >= 2**30:
        index = index.to(tl.int64)
    return index * STRIDE


@triton.jit
def columns(
    tile: tl.tensor, N: tl.constexpr, PAIRING: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's columns among `N`, and which exist. Each gate column comes with its up column."""
    lane = tl.arange(0, BLOCK)
    if PAIRING == "halves":
        inner = tile * (BLOCK // 2) + lane % (BLOCK // 2)
        column, exists = lane // (BLOCK // 2) * (N // 2) + inner, within(inner, N // 2, BLOCK // 2)
    else:
        column = tile * BLOCK + lane
        exists = within(column, N, BLOCK)
    return column, exists


@triton.jit
def unpair(both: tl.tensor, PAIRING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gate and up parts of a tile of `columns`."""
    if PAIRING == "halves":
        gate, up = both.reshape(both.shape[0], 2, both.shape[1] // 2).permute(0, 2, 1).split()
    elif PAIRING == "interleaved":
        gate, up = both.reshape(both.shape[0], both.shape[1] // 2, 2).split()
    else:
        gate, up = both, both
    return gate, up
