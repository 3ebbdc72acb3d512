"""A boolean attention mask as bits, so that a program can find the part of it that isn't empty.

The bits are (masks, words, owners). An owner is a query, whose word holds 64 keys, or the reverse.
"""

from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv

WORD = tl.constexpr(64)


@triton.jit(do_not_specialize=["queries", "keys", "mask_stride", "query_stride"])
def pack_mask(
    mask_ptr: tl.tensor,
    by_query_ptr: tl.tensor,
    by_key_ptr: tl.tensor,
    queries: int,
    keys: int,
    mask_stride: tl.int64,
    query_stride: tl.int64,
) -> None:
    down, across = tl.cdiv(queries, WORD), tl.cdiv(keys, WORD)
    index = (tl.program_id(0) // (down * across)).to(tl.int64)
    row, column = tl.program_id(0) // across % down, tl.program_id(0) % across
    bit = tl.arange(0, WORD)
    query, key = row * WORD + bit, column * WORD + bit
    places = index * mask_stride + query[:, None] * query_stride + key[None, :]
    inside = (query[:, None] < queries) & (key[None, :] < keys)
    flags = (tl.load(mask_ptr + places, mask=inside, other=0) != 0).to(tl.int64)
    words = tl.sum(flags << bit[None, :].to(tl.int64), 1)
    tl.store(by_query_ptr + (index * across + column) * queries + query, words, query < queries)
    if by_key_ptr is not None:
        words = tl.sum(flags << bit[:, None].to(tl.int64), 0)
        tl.store(by_key_ptr + (index * down + row) * keys + key, words, key < keys)


@triton.jit
def bits_of(bits_ptr: tl.tensor, index: tl.tensor, owners: int, others: int) -> tl.tensor:
    return bits_ptr + index * tl.cdiv(others, WORD) * owners


@triton.jit
def reach(
    bits_ptr: tl.tensor, owner: tl.tensor, owners: int, others: int
) -> tuple[tl.tensor, tl.tensor]:
    """The start and the end of a range that holds all the others which these owners may meet."""
    start, end = others, 0
    for first in range(0, others, 16 * WORD):
        other = first + tl.arange(0, 16)[:, None] * WORD
        inside = (other < others) & (owner[None, :] < owners)
        places = (other // WORD).to(tl.int64) * owners + owner[None, :]
        meets = tl.load(bits_ptr + places, mask=inside, other=0) != 0
        start = tl.minimum(start, tl.min(tl.where(meets, other, others)))
        end = tl.maximum(end, tl.max(tl.where(meets, other + WORD, 0)))
    return start, tl.minimum(end, others)


@triton.jit
def flags_at(
    bits_ptr: tl.tensor, owner: tl.tensor, owners: int, first: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Whether each owner meets each of the `BLOCK` others from `first`, which lie in one word."""
    first = tl.cast(first, tl.int64)
    words = tl.load(bits_ptr + first // WORD * owners + owner, owner < owners, 0)
    bit, words = tl.arange(0, BLOCK)[None, :], words[:, None] >> first % WORD
    # Shifts of 64 bits would take twice the registers.
    half = tl.where(bit < 32, words.to(tl.int32), (words >> 32).to(tl.int32))
    return half & (1 << bit % 32) != 0


_pack = Launch(pack_mask, num_warps=4)


def pack(mask: Tensor, by_key: bool) -> tuple[Tensor, Optional[Tensor]]:
    """Takes (batch, 1, queries, keys). Gives the queries' bits, and the keys' if `by_key`."""
    mask = mask if mask.stride(3) == 1 else mask.contiguous()
    (masks, _, queries, keys), (mask_stride, _, query_stride, _) = mask.shape, mask.stride()
    masks = masks if mask_stride else 1
    down, across = cdiv(queries, WORD.value), cdiv(keys, WORD.value)
    rows = mask.new_empty(masks, across, queries, dtype=torch.int64)
    columns = rows.new_empty(masks, down, keys) if by_key else None
    _pack(masks * down * across, (mask, rows, columns), queries, keys, mask_stride, query_stride)
    return rows, columns


def unpack(by_query: Tensor, keys: int) -> Tensor:
    bits = by_query.mT[..., None] >> torch.arange(WORD.value, device=by_query.device)
    return (bits & 1).bool().flatten(2)[:, None, :, :keys]
