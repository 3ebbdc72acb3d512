"""A tile of W4A16: two values to a byte, low nibble first, each stored plus 8."""

import triton
import triton.language as tl

from .tile_kernel import scales_on_a_grid as scales

__all__ = ["scales", "values"]

# Four bytes at once. A nibble stays in place, under an exponent that makes it count ones, which
# is faster than a conversion.
_UNPACK = tl.constexpr(
    "{ .reg .b32 w<2>, f; mov.b32 w0, $8; shr.b32 w1, $8, 16;"
    + "".join(
        f"lop3.b32 f, w{i // 4}, {15 << i % 4 * 4}, {150 - i % 4 * 4 << 23}, 0xEA;"
        f"sub.f32 ${i % 2 * 4 + i // 2}, f, {2.0 ** (23 - i % 4 * 4) + 8};"
        for i in range(8)
    )
    + "}"
)


@triton.jit
def values(packed: tl.tensor, weight: tl.tuple, PACKED: tl.constexpr) -> tl.tensor:
    if PACKED.ARCH:
        low, high = tl.inline_asm_elementwise(
            _UNPACK, "=r," * 8 + "r", [packed], (tl.float32, tl.float32), True, 4
        )
    else:
        low, high = (packed & 15).to(tl.float32) - 8, (packed >> 4).to(tl.float32) - 8
    return tl.interleave(low, high)
