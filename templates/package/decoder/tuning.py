"""Launch settings for attention by rule, as measured on Hopper."""

import triton
from torch import Tensor

from .._support.backend import INTERPRETED
from .._support.launch import is_hopper, processor_count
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


def span_settings(size: int, itemsize: int, short: bool, device: int) -> dict[str, int]:
    block = max(16, triton.next_power_of_2(size))
    tile_bytes = 32768 if is_hopper(device) else 8192  # by shared memory
    keys = min(SHORT_SPAN if short else 64, max(16, tile_bytes // (block * itemsize**2 // 2)))
    # With two stages, an SM holds four programs, which hide each other's waits.
    return {"BLOCK_SIZE": block, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 2 - short}


def combine_settings(size: int) -> dict[str, int]:
    return {"BLOCK_SPANS": MOST_SPANS, "BLOCK_SIZE": triton.next_power_of_2(size), "num_warps": 4}


def sequence_settings(kernel: str, size: int) -> dict[str, int]:
    padded = max(64, triton.next_power_of_2(size))
    own, others, warps, stages = (64, 32, 4, 1) if INTERPRETED else BLOCKS[kernel][padded]
    # For wide heads, the gradients of k and of v each get a program, or the registers would spill.
    roles = {"ROLES": 1 + (padded > 128)} if kernel == "keys_backward" else {}
    return {"OWN": own, "OTHERS": others, **roles, "num_warps": warps, "num_stages": stages}


def beats_sdpa(q: Tensor, k: Tensor, masked: bool, training: bool) -> bool:
    """As measured on Hopper. With no mask to skip by, the gain is the host's time alone."""
    if q.element_size() != 2 or not (INTERPRETED or is_hopper(q.get_device())):
        return False
    batch, key_heads, keys, _ = k.shape
    # A block of keys loops over all the query heads that share it, while other SMs may be idle.
    has_long_loops = training and q.numel() > batch * key_heads * 2**20
    if masked:
        return not has_long_loops or k.numel() >= 2**19
    return not has_long_loops and 2 * q.numel() * keys <= SHORT_MATMUL
