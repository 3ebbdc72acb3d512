"""Chunk sizes and launch settings by rule, as measured on an H100."""

import torch
import triton
from torch import Tensor

# Each chunk of tokens that adds to the weight's gradient reads and writes all of it, so those
# chunks are larger.
TOKENS = 1024
TOKENS_WHEN_SUMMING = 4096
COLUMNS = 16384

SCALING = {"BLOCK": 4096, "num_warps": 8}


def recomputes(hidden: Tensor, weight: Tensor) -> bool:
    """Whether to compute the logits twice, rather than sum the weight's gradient in float32.

    It pays if that matmul takes a few milliseconds at most, and the float32 buffer would be much
    of what a training step holds, as it is when the vocabulary is far larger than the batch.
    """
    return hidden.numel() <= 6 * 2**20 and len(weight) > 64 * len(hidden)


def rows_settings(vocabulary: int) -> dict[str, int]:
    # One large program for each SM keeps few rows in flight, so more of each stays in L2.
    threads = min(1024, max(64, triton.next_power_of_2(vocabulary // 64)))
    return {"THREADS": threads, "num_warps": threads // (64 if torch.version.hip else 32)}


def columns_settings(width: int) -> dict[str, int]:
    return {"BLOCK": min(4096, triton.next_power_of_2(width)), "num_warps": 8}
