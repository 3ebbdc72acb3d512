"""Which elements and angles meet in a rotary embedding, for each of its layouts, in Triton.

Each element is rotated with a partner. The partner is loaded again, not shuffled between threads.
"""

import triton
import triton.language as tl


@triton.jit
def pairing(
    col: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    ANGLES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`own, partner, cos_col, sin_col, sign`, such that the column `col` that is written holds
    `x[own] * cos[cos_col] + x[partner] * sin[sin_col] * sign`.
    """
    HALF: tl.constexpr = ROTARY // 2
    if PAIRS == "halves":
        pair, is_second = col % HALF, col >= HALF
        own, partner = col, (col + HALF) % ROTARY
    elif PAIRS == "adjacent":
        pair, is_second = col // 2, col % 2 == 1
        own, partner = col, (col ^ 1) % ROTARY
    elif BACKWARD:  # reads halves and writes neighbours
        pair, is_second = col // 2, col % 2 == 1
        own = tl.where(col < ROTARY, pair + col % 2 * HALF, col)
        partner = (own + HALF) % ROTARY
    else:
        pair, is_second = col % HALF, col >= HALF
        own = tl.where(col < ROTARY, 2 * pair + col // HALF, col)
        partner = (own ^ 1) % ROTARY

    if ANGLES != "columns":
        cos_col, sin_col = pair, pair
    elif BACKWARD:
        cos_col, sin_col = own, partner
    else:
        cos_col, sin_col = col, col
    sign = tl.where(is_second, 1.0, -1.0)
    if BACKWARD:
        sign = -sign
    return own, partner, cos_col, sin_col, sign
