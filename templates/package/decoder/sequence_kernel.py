"""Attention for many tokens in Triton (flash attention), which skips what the mask leaves empty.

A program owns a block of one head's queries, or of its keys, and loops over the other kind. So no
gradient needs an atomic sum. A `STEP` counts the heads from one token to the next: it is 1 for a
contiguous (batch, heads, tokens, size). Results lie as (batch, tokens, heads, size).
"""

import functools
from typing import Any, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cached_launch, cdiv
from . import tuning
from .mask_kernel import bits_of, flags_at, reach

LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST_BLOCK = tl.constexpr(128)
_COUNTS = ["batches", "masks", "queries", "keys"]


@triton.jit
def head_of(
    ptr: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    STEP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    first = (batch * HEADS + head) * tokens if STEP == 1 else batch * tokens * STEP + head
    return ptr + first * SIZE


@triton.jit
def tile(
    ptr: tl.tensor,
    first: tl.tensor,
    tokens: int,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask for a head's `BLOCK` tokens from `first`."""
    row = tl.arange(0, BLOCK)[:, None]
    col = tl.arange(0, 16 if SIZE < 16 else triton.next_power_of_2(SIZE))[None, :]
    ptr += tl.cast(first, tl.int64) * (STEP * SIZE)
    return ptr + (row * (STEP * SIZE) + col), (row < tokens - first) & (col < SIZE)


@triton.jit
def row_of(head: tl.tensor, first: tl.tensor, queries: int, BLOCK: tl.constexpr) -> tl.tensor:
    """Where these queries' statistics lie. Rows are padded to whole blocks, so need no mask."""
    start = head * tl.cdiv(queries, LARGEST_BLOCK) * LARGEST_BLOCK + first
    return tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)


@triton.jit
def own_queries(
    batches: int, queries: int, HEADS: tl.constexpr, OWN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, head and first query. The last block is the longest, so it is first."""
    block, head = tl.program_id(0) // (batches * HEADS), tl.program_id(0) % (batches * HEADS)
    return (head // HEADS).to(tl.int64), head % HEADS, (tl.cdiv(queries, OWN) - 1 - block) * OWN


@triton.jit
def scores_of(
    q: tl.tensor,
    k: tl.tensor,
    bits_ptr: tl.tensor,
    own: tl.tensor,
    first: tl.tensor,
    queries: int,
    keys: int,
    scaling: float,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """In base 2, for the queries from `own` and the keys from `first`."""
    OTHERS: tl.constexpr = k.shape[0]
    query, key = own + tl.arange(0, q.shape[0]), first + tl.arange(0, OTHERS)[None, :]
    if bits_ptr is not None:
        seen = flags_at(bits_ptr, query, queries, first, OTHERS)
    scores = tl.dot(q, k.T, input_precision="ieee") * (scaling * LOG2_E)
    if bits_ptr is not None:
        scores = tl.where(seen, scores, float("-inf"))
    elif first + OTHERS > (tl.minimum(own, keys) if CAUSAL else keys):
        last = tl.minimum(query[:, None], keys - 1) if CAUSAL else keys - 1
        scores = tl.where(key <= last, scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=_COUNTS)
def attend_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    y_ptr: tl.tensor,
    logsum_ptr: tl.tensor,
    batches: int,
    masks: int,
    queries: int,
    keys: int,
    scaling: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_STEP: tl.constexpr,
    K_STEP: tl.constexpr,
    V_STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    batch, head, own = own_queries(batches, queries, HEADS, OWN)
    query, key_head = own + tl.arange(0, OWN), head // (HEADS // KEY_HEADS)
    q_ptr = head_of(q_ptr, batch, head, queries, HEADS, Q_STEP, SIZE)
    k_ptr = head_of(k_ptr, batch, key_head, keys, KEY_HEADS, K_STEP, SIZE)
    v_ptr = head_of(v_ptr, batch, key_head, keys, KEY_HEADS, V_STEP, SIZE)
    q = tl.load(*tile(q_ptr, own, queries, OWN, Q_STEP, SIZE), other=0.0)
    start, end = 0, tl.minimum(own + OWN, keys) if CAUSAL else keys
    if bits_ptr is not None:
        bits_ptr = bits_of(bits_ptr, batch % masks, queries, keys)
        start, end = reach(bits_ptr, query, queries, keys)

    highest = tl.full((OWN,), -3e38, tl.float32)  # finite, for a block that is all masked
    total, y = tl.zeros((OWN,), tl.float32), tl.zeros(q.shape, tl.float32)
    for first in range(start, end, OTHERS):
        k = tl.load(*tile(k_ptr, first, keys, OTHERS, K_STEP, SIZE), other=0.0)
        v = tl.load(*tile(v_ptr, first, keys, OTHERS, V_STEP, SIZE), other=0.0)
        scores = scores_of(q, k, bits_ptr, own, first, queries, keys, scaling, CAUSAL)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        y = tl.dot(weights.to(v.dtype), v, y * decay[:, None], input_precision="ieee")
        highest = higher

    total = tl.where(total == 0, 1.0, total)  # a query that sees no key gives zeros, as in PyTorch
    y_ptr = head_of(y_ptr, batch, head, queries, HEADS, HEADS, SIZE)
    places, inside = tile(y_ptr, own, queries, OWN, HEADS, SIZE)
    tl.store(places, y * (1 / total)[:, None], inside)
    if logsum_ptr is not None:
        row = row_of(batch * HEADS + head, own, queries, OWN)
        tl.store(logsum_ptr + row, highest + tl.log2(total))


@triton.jit(do_not_specialize=_COUNTS)
def queries_backward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    logsum_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    batches: int,
    masks: int,
    queries: int,
    keys: int,
    scaling: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_STEP: tl.constexpr,
    K_STEP: tl.constexpr,
    V_STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    """Also writes the weighted mean of each query's weight gradients, for `keys_backward`."""
    batch, head, own = own_queries(batches, queries, HEADS, OWN)
    query, key_head = own + tl.arange(0, OWN), head // (HEADS // KEY_HEADS)
    q_ptr = head_of(q_ptr, batch, head, queries, HEADS, Q_STEP, SIZE)
    k_ptr = head_of(k_ptr, batch, key_head, keys, KEY_HEADS, K_STEP, SIZE)
    v_ptr = head_of(v_ptr, batch, key_head, keys, KEY_HEADS, V_STEP, SIZE)
    q = tl.load(*tile(q_ptr, own, queries, OWN, Q_STEP, SIZE), other=0.0)
    places, inside = tile(
        head_of(0, batch, head, queries, HEADS, HEADS, SIZE), own, queries, OWN, HEADS, SIZE
    )
    dy = tl.load(dy_ptr + places, inside, 0.0)
    mean = tl.sum(dy.to(tl.float32) * tl.load(y_ptr + places, inside, 0.0).to(tl.float32), 1)
    row = row_of(batch * HEADS + head, own, queries, OWN)
    tl.store(mean_ptr + row, mean)
    logsum = tl.load(logsum_ptr + row, query < queries, 0.0)
    start, end = 0, tl.minimum(own + OWN, keys) if CAUSAL else keys
    if bits_ptr is not None:
        bits_ptr = bits_of(bits_ptr, batch % masks, queries, keys)
        start, end = reach(bits_ptr, query, queries, keys)

    dq = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, OTHERS):
        k = tl.load(*tile(k_ptr, first, keys, OTHERS, K_STEP, SIZE), other=0.0)
        v = tl.load(*tile(v_ptr, first, keys, OTHERS, V_STEP, SIZE), other=0.0)
        dweights = tl.dot(dy, v.T, input_precision="ieee")
        scores = scores_of(q, k, bits_ptr, own, first, queries, keys, scaling, CAUSAL)
        dscores = tl.exp2(scores - logsum[:, None]) * (dweights - mean[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision="ieee")
    tl.store(dq_ptr + places, dq * scaling, inside)


@triton.jit(do_not_specialize=_COUNTS)
def keys_backward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    logsum_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    batches: int,
    masks: int,
    queries: int,
    keys: int,
    scaling: float,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    Q_STEP: tl.constexpr,
    K_STEP: tl.constexpr,
    V_STEP: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHERS: tl.constexpr,
    ROLES: tl.constexpr,
) -> None:
    """With two `ROLES`, dk and dv have a program each, for heads too wide to hold both sums."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    program = tl.program_id(0) // ROLES
    batch, key_head = (program // KEY_HEADS % batches).to(tl.int64), program % KEY_HEADS
    own = program // (batches * KEY_HEADS) * OWN
    key = own + tl.arange(0, OWN)
    k_ptr = head_of(k_ptr, batch, key_head, keys, KEY_HEADS, K_STEP, SIZE)
    v_ptr = head_of(v_ptr, batch, key_head, keys, KEY_HEADS, V_STEP, SIZE)
    k = tl.load(*tile(k_ptr, own, keys, OWN, K_STEP, SIZE), other=0.0)
    v = tl.load(*tile(v_ptr, own, keys, OWN, V_STEP, SIZE), other=0.0)
    start, end = own if CAUSAL else 0, queries
    if bits_ptr is not None:
        bits_ptr = bits_of(bits_ptr, batch % masks, keys, queries)
        start, end = reach(bits_ptr, key, keys, queries)
    blocks = tl.cdiv(tl.maximum(end - start, 0), OTHERS)

    for role in tl.static_range(ROLES):
        if tl.program_id(0) % ROLES == role:
            dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
            for turn in range(blocks * GROUP):
                head, first = key_head * GROUP + turn % GROUP, start + turn // GROUP * OTHERS
                query = first + tl.arange(0, OTHERS)
                q_head = head_of(q_ptr, batch, head, queries, HEADS, Q_STEP, SIZE)
                dy_head = head_of(dy_ptr, batch, head, queries, HEADS, HEADS, SIZE)
                q = tl.load(*tile(q_head, first, queries, OTHERS, Q_STEP, SIZE), other=0.0)
                dy = tl.load(*tile(dy_head, first, queries, OTHERS, HEADS, SIZE), other=0.0)
                row = row_of(batch * HEADS + head, first, queries, OTHERS)
                logsum, mean = tl.load(logsum_ptr + row), tl.load(mean_ptr + row)
                if bits_ptr is not None:
                    seen = flags_at(bits_ptr, key, keys, first, OTHERS)
                scores = tl.dot(k, q.T, input_precision="ieee")
                if role == 0:
                    dweights = tl.dot(v, dy.T, input_precision="ieee")
                scores = scores * (scaling * LOG2_E) - logsum[None, :]
                if bits_ptr is not None:
                    scores = tl.where(seen, scores, float("-inf"))
                elif CAUSAL:
                    scores = tl.where(key[:, None] <= query[None, :], scores, float("-inf"))
                weights = tl.exp2(scores)
                if role == ROLES - 1:
                    dv = tl.dot(weights.to(dy.dtype), dy, dv, input_precision="ieee")
                if role == 0:
                    dscores = weights * (dweights - mean[None, :])
                    dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision="ieee")
            target = head_of(0, batch, key_head, keys, KEY_HEADS, KEY_HEADS, SIZE)
            places, inside = tile(target, own, keys, OWN, KEY_HEADS, SIZE)
            if role == 0:
                tl.store(dk_ptr + places, dk * scaling, inside)
            if role == ROLES - 1:
                tl.store(dv_ptr + places, dv, inside)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    by_query: Optional[Tensor],
    scaling: float,
    causal: bool,
    for_backward: bool = False,
) -> tuple[Tensor, Optional[Tensor]]:
    """Takes (batch, heads, tokens, size) and a packed mask. The second result is for `backward`."""
    inputs, shape, scalars = _arguments(q, k, v, by_query, scaling)
    (heads, _, size, *_), (batch, _, queries, _, _) = shape, scalars
    y = q.new_empty(batch, queries, heads, size)
    padded = cdiv(queries, LARGEST_BLOCK.value) * LARGEST_BLOCK.value
    logsum = q.new_empty(batch, heads, padded, dtype=torch.float32) if for_backward else None
    launch, own = _launch(attend_forward, shape, scalars, causal, q.get_device())
    launch(batch * heads * cdiv(queries, own), (*inputs, by_query, y, logsum), *scalars)
    return y, logsum


def backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    by_query: Optional[Tensor],
    by_key: Optional[Tensor],
    y: Tensor,
    logsum: Tensor,
    scaling: float,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, shape, scalars = _arguments(q, k, v, by_query, scaling)
    (heads, key_heads, size, *_), (batch, _, queries, keys, _) = shape, scalars
    dq = q.new_empty_strided(q.shape, (queries * heads * size, size, heads * size, 1))
    dk = k.new_empty_strided(k.shape, (keys * key_heads * size, size, key_heads * size, 1))
    dv, shared = torch.empty_like(dk), (dy.contiguous(), logsum, torch.empty_like(logsum))
    launch, own = _launch(queries_backward, shape, scalars, causal, q.get_device())
    launch(batch * heads * cdiv(queries, own), (*inputs, by_query, *shared, y, dq), *scalars)
    launch, own = _launch(keys_backward, shape, scalars, causal, q.get_device())
    programs = batch * key_heads * cdiv(keys, own) * launch.settings["ROLES"]
    launch(programs, (*inputs, by_key, *shared, dk, dv), *scalars)
    return dq, dk, dv


def _arguments(
    q: Tensor, k: Tensor, v: Tensor, bits: Optional[Tensor], scaling: float
) -> tuple[tuple, tuple, tuple]:
    """What the three kernels share: their first tensors, their first constants, and the scalars."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = q.shape, k.shape
    inputs, steps = zip(_with_step(q), _with_step(k), _with_step(v))
    masks = 0 if bits is None else bits.shape[0]
    return inputs, (heads, key_heads, size, *steps), (batch, masks, queries, keys, scaling)


def _with_step(x: Tensor) -> tuple[Tensor, int]:
    if not x.is_contiguous():
        (_, _, tokens, size), strides = x.shape, x.stride()
        step = strides[2] // size
        if step > 1 and strides == (tokens * step * size, size, step * size, 1):
            return x, step
    return x.contiguous(), 1


@functools.lru_cache(maxsize=4096)
def _launch(
    kernel: Any, shape: tuple[int, ...], scalars: tuple, causal: bool, device: int
) -> tuple[Launch, int]:
    """The launch, and the tokens that each of its programs owns."""
    sizes = dict(zip(("HEADS", "KEY_HEADS", "SIZE", "Q_STEP", "K_STEP", "V_STEP"), shape))
    (heads, _, size, *_), (batch, masks, queries, keys, _) = shape, scalars
    work = batch * heads * queries, keys, size, masks > 0, causal
    settings = tuning.sequence_settings(kernel.__name__, *work, device)
    return cached_launch(kernel, **sizes, CAUSAL=causal, **settings), settings["OWN"]
