"""Attention for one new token in Triton. The mask is read as it is, with no conversion.

A program takes one key head, with all the query heads that share it, and a span of the cache. With
more than one span, a second launch combines their results (flash-decoding).
"""

import functools
from typing import Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv, take_turn
from .._support.runtime import contiguous
from .._support.slot import live_range
from . import tuning


@triton.jit(do_not_specialize=["length", "window", "spans", "k_stride", "v_stride", "mask_stride"])
def attend_span(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    y_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    newest_ptr: tl.tensor,
    length: int,
    window: int,
    spans: int,
    k_stride: int,
    v_stride: int,
    mask_stride: int,
    scaling: float,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`k_stride` and `v_stride` count the tokens from one head to the next.

    The mask is `mask_ptr` if it holds flags, and `bias_ptr` if it is added to the scores.
    With `newest_ptr`, only that key and the rest of its `window` are read.
    """
    if newest_ptr is not None:  # which was written long before the previous kernel
        length = tl.load(newest_ptr).to(tl.int32) + 1
    oldest = tl.maximum(length - window, 0)
    span = tl.cdiv(length - oldest, spans * BLOCK_KEYS) * BLOCK_KEYS
    take_turn(OVERLAP)
    head, part = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans
    member, col = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    query, is_query = head * GROUP + member, (member < GROUP) & (col < SIZE)
    q = tl.load(q_ptr + query * SIZE + col, mask=is_query, other=0.0)

    highest = tl.full((BLOCK_GROUP, 1), -3e38, tl.float32)  # finite, for a span that is all masked
    total = tl.zeros((BLOCK_GROUP, 1), tl.float32)
    y = tl.zeros((BLOCK_GROUP, BLOCK_SIZE), tl.float32)
    if sinks_ptr is not None:  # a sink is a key of the first span, with a value of zero
        has_sink = member < tl.where(part == 0, GROUP, 0)
        sink = tl.load(sinks_ptr + head % KEY_HEADS * GROUP + member, mask=has_sink, other=0.0)
        highest = tl.where(has_sink, tl.maximum(sink.to(tl.float32), highest), highest)
        total = has_sink.to(tl.float32)
    end = tl.minimum(length, oldest + (part + 1) * span)
    for first in range(oldest + part * span, end, BLOCK_KEYS):
        key = first + tl.arange(0, BLOCK_KEYS)
        seen = key < end
        inside = seen[:, None] & (col < SIZE)
        k = tl.load(k_ptr + (head * k_stride + key[:, None]) * SIZE + col, mask=inside, other=0.0)
        v = tl.load(v_ptr + (head * v_stride + key[:, None]) * SIZE + col, mask=inside, other=0.0)
        if mask_ptr is not None:
            seen &= tl.load(mask_ptr + head // KEY_HEADS * mask_stride + key, seen, other=0) != 0
        scores = tl.dot(q, k.T, input_precision="ieee") * scaling
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + head // KEY_HEADS * mask_stride + key, seen, other=0.0)
            scores += bias.to(tl.float32)[None, :]
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - higher), tl.exp(highest - higher)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        y = tl.dot(weights.to(v.dtype), v, y * decay, input_precision="ieee")
        highest = higher

    if parts_ptr is None:  # a query that may see no key gives zeros, as in PyTorch
        tl.store(y_ptr + query * SIZE + col, y / tl.maximum(total, 1.0), mask=is_query)
    else:
        row = parts_ptr + (query * spans + part) * (SIZE + 2)
        tl.store(row + col, y, mask=is_query)
        tl.store(row + SIZE, highest, mask=member < GROUP)
        tl.store(row + SIZE + 1, total, mask=member < GROUP)


@triton.jit(do_not_specialize=["spans"])
def combine_spans(
    parts_ptr: tl.tensor,
    y_ptr: tl.tensor,
    spans: int,
    SIZE: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    query = tl.program_id(0).to(tl.int64)
    part, col = tl.arange(0, BLOCK_SPANS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    row = parts_ptr + (query * spans + part) * (SIZE + 2)
    y = tl.load(row + col, mask=(part < spans) & (col < SIZE), other=0.0)
    highest = tl.load(row + SIZE, mask=part < spans, other=-3e38)
    total = tl.load(row + SIZE + 1, mask=part < spans, other=0.0)
    decay = tl.exp(highest - tl.max(highest))
    y = tl.sum(y * decay, 0, keep_dims=True) / tl.maximum(tl.sum(total * decay), 1.0)
    tl.store(y_ptr + query * SIZE + col, y, mask=col < SIZE)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Optional[Tensor],
    scaling: float,
    sinks: Optional[Tensor] = None,
) -> Tensor:
    """Takes (batch, heads, tokens, size), and gives (batch, 1, heads, size)."""
    batch, heads, _, size = q.shape
    _, key_heads, length, _ = k.shape
    newest, window = live_range(k)
    sizes = batch, heads, key_heads, min(length, window), size, q.element_size()
    launch, spans = _plan(*sizes, mask is not None, q.get_device())

    k_stride = v_stride = length
    if not (k.is_contiguous() and v.is_contiguous()):
        (k, k_stride), (v, v_stride) = _by_head(k), _by_head(v)
    mask = None if mask is None else mask.contiguous()
    mask_stride = 0 if mask is None or mask.shape[0] == 1 else length
    y = q.new_empty(batch, 1, heads, size)
    parts = None
    if spans > 1:
        parts = q.new_empty((batch * heads, spans, size + 2), dtype=torch.float32)
    masks = (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)
    tensors = (q.contiguous(), k, v, *masks, contiguous(sinks), y, parts, newest)
    scalars = (length, window, spans, k_stride, v_stride, mask_stride, scaling)
    launch(batch * key_heads * spans, tensors, *scalars)
    if spans > 1:
        _combine_launch(size)(batch * heads, (parts, y), spans)
    return y


def _by_head(x: Tensor) -> tuple[Tensor, int]:
    """`x`, and the tokens from one head to the next. A slice of a longer cache isn't copied."""
    _, heads, length, size = x.shape
    if not x.is_contiguous():
        strides = x.stride()
        if strides == (heads * strides[1], strides[1], size, 1) and strides[1] % size == 0:
            return x, strides[1] // size
        x = x.contiguous()
    return x, length


@functools.lru_cache(maxsize=4096)
def _plan(
    batch: int,
    heads: int,
    key_heads: int,
    length: int,
    size: int,
    itemsize: int,
    masked: bool,
    device: int,
) -> tuple[Launch, int]:
    """The launch, and its number of spans."""
    wanted = tuning.span_count(length, size, batch * key_heads, masked, device)
    short = wanted > 1 and length <= wanted * tuning.SHORT_SPAN
    cached = 1 << (batch * key_heads * length - 1).bit_length()  # a cache grows at every step
    launch = _span_launch(cached, key_heads, heads // key_heads, size, itemsize, short, device)
    blocks = cdiv(length, launch.settings["BLOCK_KEYS"])
    return launch, cdiv(blocks, cdiv(blocks, wanted))


@functools.cache
def _span_launch(
    cached: int, key_heads: int, group: int, size: int, itemsize: int, short: bool, device: int
) -> Launch:
    sizes = {"KEY_HEADS": key_heads, "GROUP": group, "SIZE": size}
    settings = tuning.span_settings(cached, group, size, itemsize, short, device)
    block_group = max(16, triton.next_power_of_2(group))  # `tl.dot` takes at least 16 rows
    return cached_launch(attend_span, **sizes, BLOCK_GROUP=block_group, **settings)


@functools.cache
def _combine_launch(size: int) -> Launch:
    return Launch(combine_spans, SIZE=size, **tuning.combine_settings(size))
