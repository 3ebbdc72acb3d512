"""A tile of bitsandbytes' 4 bits: each nibble indexes a table, a byte's high one first.

The weight's pointers are: bytes, scales and table. If the scales are quantised too, they are
bytes, and their own scales, table and offset follow.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def look_up(table: tuple[float, ...]) -> str:
    """PTX for four bytes. Each lane of a warp holds one entry, and a shuffle fetches it.

    The compiler chooses a lane's entry once. A shuffle reads five bits, so two lanes hold each.
    """
    code = "{ .reg .b32 lane, entry, index; .reg .pred p; mov.u32 lane, %tid.x;"
    code += "and.b32 lane, lane, 15; mov.b32 entry, 0;"
    for i in range(16):
        code += f"setp.eq.u32 p, lane, {i}; selp.f32 entry, {table[i]:.9e}, entry, p;"
    for i in range(8):
        code += f"shr.b32 index, $8, {4 * i};"
        code += f"shfl.sync.idx.b32 ${i % 2 * 4 + i // 2}, entry, index, 31, -1;"
    return code + "}"


@triton.jit
def values(packed: tl.tensor, weight: tl.tuple, PACKED: tl.constexpr) -> tl.tensor:
    if PACKED.ARCH:
        low, high = tl.inline_asm_elementwise(
            look_up(PACKED.TABLE), "=r," * 8 + "r", [packed], (tl.float32, tl.float32), True, 4
        )
    else:
        low, high = tl.load(weight[2] + (packed & 15)), tl.load(weight[2] + (packed >> 4))
    return tl.interleave(high, low)


@triton.jit
def scales(
    weight: tl.tuple,
    n: tl.tensor,
    span: tl.tensor,
    mask: tl.tensor,
    PACKED: tl.constexpr,
    first=None,
) -> tl.tensor:
    """Groups run on from one row into the next, and 256 of them share a scale's scale."""
    group = (n * (PACKED.K // PACKED.SPAN) + span) // (PACKED.GROUP // PACKED.SPAN)
    if len(weight) == 3:
        return tl.load(weight[1] + group, mask, other=0.0)
    else:  # a loop can only fetch ahead in words
        if PACKED.OPT & 8:
            corner = n * (PACKED.K // PACKED.SPAN) + first
            words = tl.load(weight[1] + (corner >> 2) + tl.arange(0, span.shape[1] // 4)[None, :])
            index = (
                tl.interleave(
                    tl.interleave(words, words >> 16), tl.interleave(words >> 8, words >> 24)
                )
                & 255
            )
            group = corner
        else:
            index = tl.load(weight[1] + (group >> 2), mask, other=0) >> (group & 3) * 8 & 255
        if (
            PACKED.ARCH and PACKED.OPT & 4
        ):  # Triton would spend half of a loop's stages on this load
            code: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
            inner = tl.inline_asm_elementwise(
                code, "=r,l", [weight[4] + index], tl.float32, True, 1
            )
        else:
            inner = tl.load(weight[4] + index)
        return inner * (
            tl.load(weight[3] + (group >> 8))
            if PACKED.OPT & 8
            else tl.load(weight[3] + (group >> 8), mask, other=0.0)
        ) + tl.load(weight[5])
