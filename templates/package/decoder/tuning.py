"""Launch settings for attention by rule, as measured on Hopper."""

import functools
from typing import Any

import triton

from .._support.backend import INTERPRETED
from .._support.card_table import every, tuned
from .._support.launch import is_hopper, processor_count, shared_bytes
from ..mlp.tuning import SHORT_MATMUL

# For one token, programs share out the cache in spans.
MOST_SPANS = 64
SHORT_SPAN = 32
# The key elements in a head, up to which a second launch costs more than it saves. A step with no
# mask is an eager one, which the host limits. A fixed cache has a mask, and runs in a graph.
ONE_SPAN, ONE_MASKED_SPAN = 2**17, 2**13
if INTERPRETED:  # so that a cache that it can afford is split too
    ONE_SPAN = ONE_MASKED_SPAN

# For many tokens, by the head's padded size: the tokens that a program owns, those that it takes
# in each turn of its loop, warps and stages.
BLOCKS = {
    "attend_forward": {64: (64, 64, 4, 3), 128: (64, 64, 4, 3), 256: (128, 64, 8, 2)},
    "queries_backward": {64: (64, 64, 4, 3), 128: (128, 64, 8, 3), 256: (128, 32, 8, 2)},
    "keys_backward": {64: (64, 64, 4, 3), 128: (64, 32, 4, 3), 256: (64, 32, 4, 2)},
}


def span_count(length: int, size: int, key_heads: int, masked: bool, device: int) -> int:
    """At most so many spans fill the SMs. `key_heads` counts those of the whole batch."""
    if length * size <= (ONE_MASKED_SPAN if masked else ONE_SPAN):
        return 1
    programs = 8 if INTERPRETED else 4 * processor_count(device)
    return min(MOST_SPANS, max(1, round(programs / key_heads)))


def _span_candidates(group: int, size: int, itemsize: int, device: int, **_: Any) -> list[Any]:
    block = max(16, triton.next_power_of_2(size))
    found = every(BLOCK_SIZE=[block], BLOCK_KEYS=(32, 64), num_warps=(2, 4), num_stages=(1, 2, 3))
    tokens = shared_bytes(device) // (block * itemsize) - 2 * max(16, group)
    return [tile for tile in found if 2 * tile["BLOCK_KEYS"] * tile["num_stages"] <= tokens]


@tuned(_span_candidates, near=["cached"])
def span_settings(
    cached: int, group: int, size: int, itemsize: int, short: bool, device: int
) -> dict[str, int]:
    """`cached` counts the keys of all the heads in the batch."""
    block = max(16, triton.next_power_of_2(size))
    tile_bytes = 32768 if is_hopper(device) else 8192  # by shared memory
    keys = min(SHORT_SPAN if short else 64, max(16, tile_bytes // (block * itemsize**2 // 2)))
    # With two stages, an SM holds four programs, which hide each other's waits.
    return {"BLOCK_SIZE": block, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 2 - short}


def combine_settings(size: int) -> dict[str, int]:
    return {"BLOCK_SPANS": MOST_SPANS, "BLOCK_SIZE": triton.next_power_of_2(size), "num_warps": 4}


def _sequence_candidates(kernel: str, size: int, device: int, **_: Any) -> list[dict[str, int]]:
    """Shared memory holds two tiles of a program's own tokens, and two more for each stage."""
    tokens = shared_bytes(device) // (4 * triton.next_power_of_2(size))
    return [
        _sequence_tile(kernel, size, own, others, own // 16, stages)
        for own in (64, 128)
        for others in (32, 64)
        for stages in (2, 3)
        if own + stages * others <= tokens
    ]


@tuned(_sequence_candidates, near=["rows", "keys"])
def sequence_settings(
    kernel: str, rows: int, keys: int, size: int, masked: bool, causal: bool, device: int
) -> dict[str, int]:
    """`rows` counts the queries of all the heads in the batch."""
    padded = max(64, triton.next_power_of_2(size))
    blocks = BLOCKS[kernel][padded] if is_hopper(device) else (64, 32, 4, 1)
    return _sequence_tile(kernel, size, *blocks)


def _sequence_tile(
    kernel: str, size: int, own: int, others: int, warps: int, stages: int
) -> dict[str, int]:
    # For wide heads, the gradients of k and of v each get a program, or the registers would spill.
    roles = {"ROLES": 1 + (size > 128)} if kernel == "keys_backward" else {}
    return {"OWN": own, "OTHERS": others, **roles, "num_warps": warps, "num_stages": stages}


@functools.lru_cache(maxsize=4096)
@tuned(lambda itemsize, **_: [True] if itemsize == 2 else [], near=["batch", "queries", "keys"])
def beats_sdpa(
    batch: int,
    heads: int,
    queries: int,
    size: int,
    key_heads: int,
    keys: int,
    itemsize: int,
    masked: bool,
    training: bool,
    device: int,
) -> bool:
    """As measured on Hopper. With no mask to skip by, the gain is the host's time alone."""
    if itemsize != 2 or not (INTERPRETED or is_hopper(device)):
        return False
    # A block of keys loops over all the query heads that share it, while other SMs may be idle.
    has_long_loops = training and heads * queries * size > key_heads * 2**20
    if masked:
        return not has_long_loops or batch * key_heads * keys * size >= 2**19
    return not has_long_loops and 2 * batch * heads * queries * size * keys <= SHORT_MATMUL
