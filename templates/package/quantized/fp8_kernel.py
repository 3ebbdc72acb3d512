"""A tile of FP8: each byte is an e4m3 value."""

import triton
import triton.language as tl

from .tile_kernel import scales_on_a_grid as scales

__all__ = ["scales", "values"]


@triton.jit
def values(packed: tl.tensor, weight: tl.tuple, PACKED: tl.constexpr) -> tl.tensor:
    if PACKED.ARCH >= 89:
        return packed.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # with one more bit of exponent, it is a float16 that is 256 times too small
        bits = (packed.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        return bits.to(tl.float16, bitcast=True) * 256
