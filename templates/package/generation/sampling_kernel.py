"""Top-k, top-p and the draw in Triton, with no sort. Scores are (batch, vocabulary), in float32.

One launch finds the highest score of each chunk of a row. In a second, a program takes a row. It
lists the chunks that could hold a token that is kept, and finds each cut by bisection among those.
"""

import functools
from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv, take_turn

CHUNK = 32
MOST_CHUNKS = 2**14
MOST_RANKED = 4096
ID_BITS = tl.constexpr(24)
LOWEST, HIGHEST = tl.constexpr(-(2**56)), tl.constexpr(2**56)  # beyond every key


class Row(NamedTuple):
    scores_ptr: tl.tensor
    listed_ptr: tl.tensor  # the numbers of its chunks that have candidates
    listed: tl.tensor  # how many there are
    scale: tl.tensor  # one over the temperature
    top: tl.tensor  # its highest score, scaled


@triton.jit
def key_of(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An integer that sorts as stock's stable sort does: by score, and then by token."""
    bits = (score + 0.0).to(tl.int32, bitcast=True)  # the sum makes -0 into 0
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << ID_BITS | token


@triton.jit
def chunk_peaks(
    scores_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    scale: float,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    blocks = tl.cdiv(CHUNKS, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    chunk = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = tl.load(scores_ptr + row * VOCABULARY + token, token < VOCABULARY, other=float("-inf"))
    peak = tl.max(tl.where(x == x, x, float("inf")), 1)  # so that a NaN is noticed
    tl.store(peaks_ptr + row * CHUNKS + chunk, peak * scale, mask=chunk < CHUNKS)


@triton.jit
def candidates(
    row: Row, first: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores, tokens and keys of some listed chunks. Where there is none, the key is LOWEST."""
    index = first + tl.arange(0, BLOCK)[:, None]
    chunk = tl.load(row.listed_ptr + index, mask=index < row.listed, other=0)
    token = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    exists = (index < row.listed) & (token < VOCABULARY)
    x = tl.load(row.scores_ptr + token, mask=exists, other=float("-inf")) * row.scale
    return x, token, tl.where(exists, key_of(x, token), LOWEST)


@triton.jit
def split_at(
    row: Row,
    pivot: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or mass of the keys from `pivot` up, the least of those, and the next one down."""
    weight = tl.zeros((BLOCK, CHUNK), tl.float32)
    above = tl.full((BLOCK, CHUNK), HIGHEST, tl.int64)
    below = tl.full((BLOCK, CHUNK), LOWEST, tl.int64)
    for first in range(0, row.listed, BLOCK):
        x, _, key = candidates(row, first, VOCABULARY, CHUNK, BLOCK)
        weight += tl.where(key >= pivot, tl.exp(x - row.top) if BY_MASS else 1.0, 0.0)
        above = tl.minimum(above, tl.where(key >= pivot, key, HIGHEST))
        below = tl.maximum(below, tl.where(key >= pivot, LOWEST, key))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def bisect(
    row: Row,
    low: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest key from which up there is the `wanted` count or mass. For a count, ties join."""
    IGNORED: tl.constexpr = 0 if BY_MASS else ID_BITS
    low, high = low >> IGNORED, high >> IGNORED
    while low < high:
        pivot = (low + high + 1) >> 1 << IGNORED
        weight, above, below = split_at(row, pivot, BY_MASS, VOCABULARY, CHUNK, BLOCK)
        is_enough = (weight >= wanted) & (weight > 0)
        low = tl.where(is_enough, above >> IGNORED, low)
        high = tl.where(is_enough, high, below >> IGNORED)
    return low << IGNORED


@triton.jit
def race(
    row: Row,
    noise_ptr: tl.tensor,
    cut: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens from `cut` up, the one with the highest probability over its noise."""
    best = tl.full((BLOCK, CHUNK), float("-inf"), tl.float32)
    winners = tl.zeros((BLOCK, CHUNK), tl.int32)
    for first in range(0, row.listed, BLOCK):
        x, token, key = candidates(row, first, VOCABULARY, CHUNK, BLOCK)
        noise = tl.load(noise_ptr + token, mask=token < VOCABULARY, other=1.0)
        odds = tl.where(key >= cut, tl.exp(x - row.top) / noise, float("-inf"))
        winners, best = tl.where(odds > best, token, winners), tl.maximum(odds, best)
    return tl.min(tl.where(best == tl.max(best), winners, VOCABULARY - 1))


@triton.jit
def floor_for_top_k(peaks: tl.tensor, top: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A score that at least `top_k` peaks reach, and few more. No token below it is kept."""
    low = tl.min(tl.where(peaks > float("-inf"), peaks, top))
    high, turns = top, 16
    while turns > 0:
        pivot = 0.5 * low + 0.5 * high
        count = tl.sum((peaks >= pivot).to(tl.int32))
        low, high = tl.where(count >= top_k, pivot, low), tl.where(count >= top_k, high, pivot)
        turns = tl.where((count >= top_k) & (4 * count <= 5 * top_k), 0, turns - 1)
    return tl.where(tl.sum((peaks >= low).to(tl.int32)) >= top_k, low, float("-inf"))


@triton.jit(do_not_specialize=["top_k"], debug=True)
def cut_and_draw(
    scores_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    listed_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    top_k: int,
    top_p: float,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With noise, `out_ptr` gets each row's token. Without, it gets the scores that are kept."""
    take_turn(OVERLAP)
    place = tl.program_id(0).to(tl.int64)
    chunk = tl.arange(0, triton.next_power_of_2(CHUNKS))
    peaks = tl.load(peaks_ptr + place * CHUNKS + chunk, chunk < CHUNKS, other=float("-inf"))
    top = tl.max(peaks)
    tl.device_assert(tl.abs(top) < float("inf"), "the scores hold NaN or inf, or are all -inf")
    floor = float("-inf")
    if top_k < VOCABULARY:
        floor = floor_for_top_k(peaks, top, top_k)
    elif top_p < 1.0:  # all the tokens below this have less mass together than float32 can tell
        floor = top - 17.0 - tl.log(VOCABULARY * 1.0)
    is_listed = (peaks >= floor) & (peaks > float("-inf"))
    listed_ptr += place * CHUNKS
    tl.store(listed_ptr + tl.cumsum(is_listed.to(tl.int32)) - 1, chunk, mask=is_listed)
    tl.debug_barrier()
    listed = tl.sum(is_listed.to(tl.int32))
    row = Row(scores_ptr + place * VOCABULARY, listed_ptr, listed, scale, top)

    cut, highest = key_of(floor, 0), key_of(top, 2**ID_BITS - 1)
    if top_k < VOCABULARY:
        cut = bisect(row, cut, highest, top_k * 1.0, False, VOCABULARY, CHUNK, BLOCK)
    wanted = float("inf")
    if top_p < 1.0:
        mass, cut, _ = split_at(row, cut, True, VOCABULARY, CHUNK, BLOCK)
        wanted = top_p * mass

    if noise_ptr is None:
        if top_p < 1.0:
            cut = bisect(row, cut, highest, wanted, True, VOCABULARY, CHUNK, BLOCK)
        for first in range(0, listed, BLOCK):
            x, token, key = candidates(row, first, VOCABULARY, CHUNK, BLOCK)
            tl.store(out_ptr + place * VOCABULARY + token, x, mask=key >= cut)
    else:
        # A winner that top-p keeps would also have won among only those that it keeps. Any other
        # drops out, with all below it. So about `1 / top_p` races do the work of a bisection.
        is_open = top_p >= 0.0
        while is_open:
            winner = race(row, noise_ptr + place * VOCABULARY, cut, VOCABULARY, CHUNK, BLOCK)
            tl.store(out_ptr + place, winner)
            cut, ahead = key_of(tl.load(row.scores_ptr + winner) * scale, winner) + 1, 0.0
            if top_p < 1.0:
                ahead, _, _ = split_at(row, cut, True, VOCABULARY, CHUNK, BLOCK)
            is_open = (ahead >= wanted) & (ahead > 0)


def takes(scores: Tensor, top_k: int, *, draws: bool) -> bool:
    """Without top-k, a bisection reads the whole row many times, and a sort is faster."""
    is_plain = scores.ndim == 2 and scores.dtype == torch.float32 and scores.numel() > 0
    return is_plain and scores.shape[1] <= CHUNK * MOST_CHUNKS and (draws or top_k <= MOST_RANKED)


def warp(scores: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """`scores / temperature`, with -inf for the tokens that are cut."""
    return _launch(scores, None, torch.full_like(scores, -torch.inf), temperature, top_k, top_p)


def draw(scores: Tensor, noise: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Tokens, (batch, 1), from what `warp` gives. Each score has its exponential `noise`."""
    tokens = scores.new_empty((len(scores), 1), dtype=torch.long)
    return _launch(scores, noise, tokens, temperature, top_k, top_p)


def _launch(
    scores: Tensor,
    noise: Optional[Tensor],
    out: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Tensor:
    batch, vocabulary = scores.shape
    chunks, scale = cdiv(vocabulary, CHUNK), 1 / temperature
    first, second = _launches(vocabulary, few=top_k <= 100)
    peaks = scores.new_empty((batch, chunks))
    listed = torch.empty_like(peaks, dtype=torch.int32)
    first(batch * cdiv(chunks, first.settings["BLOCK"]), (scores, peaks), scale)
    second(batch, (scores, peaks, listed, noise, out), scale, min(top_k, vocabulary), top_p)
    return out


@functools.cache
def _launches(vocabulary: int, few: bool) -> tuple[Launch, Launch]:
    """With `few` candidates, the time goes to reductions, which are quicker in fewer warps."""
    sizes = {"VOCABULARY": vocabulary, "CHUNKS": cdiv(vocabulary, CHUNK), "CHUNK": CHUNK}
    tile = {"BLOCK": 64, "num_warps": 8} if few else {"BLOCK": 256, "num_warps": 16}
    return (
        Launch(chunk_peaks, **sizes, BLOCK=128, num_warps=4),
        Launch(cut_and_draw, **sizes, **tile, sanitize_overflow=False),
    )
