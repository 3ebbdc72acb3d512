"""Reading a tile of a packed weight. A format's kernel file gives two device functions:

    values(packed, weight, PACKED)                   from (n, bytes) to (n, bytes * PER_BYTE)
    scales(weight, n, first, ahead, mask, PACKED)    in float32, for span `first + ahead` of row `n`

`weight` is a tuple of pointers: to the bytes, (N, K / PER_BYTE), and then to the format's own.
A span is SPAN inputs in a row, which share a scale.
"""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Packed:
    """A `Format`'s numbers, for a weight with K inputs. Kernels take this as one constant."""

    K: int
    SPAN: int
    PER_BYTE: int
    GROUP: int
    ROWS: int
    TABLE: tuple[float, ...]
    ARCH: int  # such as 90 for Hopper, or 0 where there is no PTX


@triton.jit
def load_spans(
    weight: tl.tuple,
    corner: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    BLOCK_N: tl.constexpr,
    SPANS: tl.constexpr,
    PACKED: tl.constexpr,
    VALUES: tl.constexpr,
    SCALES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The values, (BLOCK_N, SPANS, SPAN), and their scales, from output `corner` and span `first`.

    Past `outputs` the last one repeats, which costs less than a mask.
    """
    BYTES: tl.constexpr = PACKED.SPAN // PACKED.PER_BYTE
    ROW: tl.constexpr = PACKED.K // PACKED.SPAN
    IS_EVEN: tl.constexpr = ROW % SPANS == 0
    n = tl.minimum(corner + tl.arange(0, BLOCK_N)[:, None], outputs - 1)
    byte = first * BYTES + tl.arange(0, SPANS * BYTES)[None, :]
    packed = tl.load(weight[0] + n * (ROW * BYTES) + byte, (byte < ROW * BYTES) | IS_EVEN, other=0)
    ahead = tl.arange(0, SPANS)[None, :]
    if SPANS >= 32:  # a thread has a span. With the scales in one row, it loads that span's own
        place = tl.arange(0, BLOCK_N * SPANS)
        n, ahead = tl.minimum(corner + place // SPANS, outputs - 1), place % SPANS
    scales = SCALES(weight, n, first, ahead, (first + ahead < ROW) | IS_EVEN, PACKED)
    values = VALUES(packed, weight, PACKED)
    return values.reshape(BLOCK_N, SPANS, PACKED.SPAN), scales.reshape(BLOCK_N, SPANS)


@triton.jit
def load_inputs(
    ptr: tl.tensor, first: tl.tensor, SPANS: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """One row's, from span `first`, as float32 (1, SPANS, SPAN)."""
    ROW: tl.constexpr = PACKED.K // PACKED.SPAN
    span = first + tl.arange(0, SPANS)[:, None]
    x = in_pieces(ptr + span * PACKED.SPAN, (span < ROW) | (ROW % SPANS == 0), PACKED.SPAN)
    return x.reshape(1, SPANS, PACKED.SPAN)


@triton.jit
def in_pieces(ptr: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One load would spread a span over several threads, but its weights are all in one."""
    if WIDTH <= 8:
        return tl.load(ptr + tl.arange(0, WIDTH), mask, other=0.0).to(tl.float32)
    else:
        head = in_pieces(ptr, mask, WIDTH // 2)
        tail = in_pieces(ptr + WIDTH // 2, mask, WIDTH // 2)
        return tl.join(head, tail).permute(0, 2, 1).reshape(ptr.shape[0], WIDTH)


@triton.jit
def scales_on_a_grid(
    weight: tl.tuple,
    n: tl.tensor,
    first: tl.tensor,
    ahead: tl.tensor,
    mask: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """One scale for each ROWS outputs and GROUP inputs. A byte is a float32's exponent."""
    GROUPS: tl.constexpr = (PACKED.K + PACKED.GROUP - 1) // PACKED.GROUP
    places = n // PACKED.ROWS * GROUPS + (first + ahead) // (PACKED.GROUP // PACKED.SPAN)
    scales = tl.load(weight[1] + places, mask, other=0)
    if scales.dtype.is_uint8():
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scales.to(tl.float32)
