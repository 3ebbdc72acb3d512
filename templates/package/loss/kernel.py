"""Cross-entropy in Triton. The kernels overwrite logits with their gradient.

Logits are contiguous, and their rows may be padded to a `WIDTH` beyond the vocabulary.
"""

import functools
from typing import NamedTuple, Optional

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._support.launch import Launch, cdiv
from . import tuning

# The forward pass knows no loss scale yet. It stores gradients this many times too large, or small
# probabilities would vanish in float16.
GAIN = 2.0**15
LOG2_E = tl.constexpr(1.4426950408889634)


class Variant(NamedTuple):
    ignore_index: int
    scale: float
    cap: Optional[float]


@triton.jit
def capped(x: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The logits that the loss sees, and the cap's derivative there."""
    x = x.to(tl.float32) * SCALE
    slope = 1.0
    if CAP is not None:
        x *= 1 / CAP
        decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        inverse = 1 / (1 + decay)
        tanh = tl.where(x < 0, decay - 1, 1 - decay) * inverse
        # Near zero that difference loses digits, which a large cap would magnify.
        s = x * x
        series = 1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        tanh = tl.where(s < 0.0625, x * series, tanh)
        x, slope = tanh * CAP, 4 * decay * inverse * inverse
    return x, slope


@triton.jit
def add_block(x: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each thread keeps its own maximum and sum of exponentials, so none waits for another."""
    new_top = tl.maximum(top, tl.max(tl.max(x, axis=2, keep_dims=True), axis=0, keep_dims=True))
    terms = tl.exp2((x - new_top) * LOG2_E)
    block = tl.sum(tl.sum(terms, axis=2, keep_dims=True), axis=0, keep_dims=True)
    return new_top, total * tl.exp2((top - new_top) * LOG2_E) + block


@triton.jit(do_not_specialize=["ignore_index"])
def cross_entropy_rows(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    tops_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    ignore_index: int,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    GAIN: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program reads its row twice: for the log-sum-exp, and unless `GAIN` is None, to write."""
    BLOCK: tl.constexpr = 2 * THREADS * 8  # a thread loads two packs of eight
    WHOLE: tl.constexpr = VOCABULARY // BLOCK * BLOCK
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * WIDTH
    pack = tl.arange(0, 2)[:, None, None] * THREADS + tl.arange(0, THREADS)[None, :, None]
    col = pack * 8 + tl.arange(0, 8)[None, None, :]

    target = tl.load(targets_ptr + row)
    counts = target != ignore_index
    in_range = (target >= 0) & (target < VOCABULARY)
    chosen, chosen_slope = capped(tl.load(row_ptr + target, in_range, other=0.0), SCALE, CAP)

    top = tl.full((1, THREADS, 1), -1e30, tl.float32)
    total = tl.zeros((1, THREADS, 1), tl.float32)
    for start in range(0, WHOLE, BLOCK):
        x, slope = capped(tl.load(row_ptr + start + col, eviction_policy="evict_last"), SCALE, CAP)
        top, total = add_block(x, top, total)
    in_row = WHOLE + col < WIDTH
    rest, rest_slope = capped(tl.load(row_ptr + WHOLE + col, in_row, other=0.0), SCALE, CAP)
    rest = tl.where(WHOLE + col < VOCABULARY, rest, float("-inf"))
    top, total = add_block(rest, top, total)
    row_top = tl.max(top)
    row_total = tl.sum(total * tl.exp2((top - row_top) * LOG2_E))
    loss = tl.where(in_range, row_top - chosen + tl.log(row_total), float("nan"))
    tl.store(losses_ptr + row, tl.where(counts, loss, 0.0))
    tl.store(tops_ptr + row, row_top)  # kept apart, since their sum would lose digits
    tl.store(log_totals_ptr + row, tl.log(row_total))

    if GAIN is not None:
        gain = tl.where(counts, GAIN, 0.0)
        share = gain / row_total
        gradient = tl.exp2((rest - row_top) * LOG2_E) * share * rest_slope
        tl.store(row_ptr + WHOLE + col, gradient, in_row)
        # Backwards, since the end of the row is the likeliest to be in the cache still.
        for done in range(0, WHOLE, BLOCK):
            block_ptr = row_ptr + (WHOLE - BLOCK - done) + col
            x, slope = capped(tl.load(block_ptr, eviction_policy="evict_first"), SCALE, CAP)
            gradient = tl.exp2((x - row_top) * LOG2_E) * share * slope
            tl.store(block_ptr, gradient, eviction_policy="evict_first")
        tl.debug_barrier()  # another thread has just written the target's place
        at_target = (tl.exp2((chosen - row_top) * LOG2_E) * share - gain) * chosen_slope
        tl.store(row_ptr + target, at_target, in_range)


@triton.jit(do_not_specialize=["ignore_index", "first"])
def cross_entropy_columns(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    tops_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    dloss_ptr: tl.tensor,
    ignore_index: int,
    first: int,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The gradient of the vocabulary from `first` on, given what `cross_entropy_rows` found."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    col = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    block_ptr = logits_ptr + row * WIDTH + col
    x, slope = capped(tl.load(block_ptr, col < WIDTH, other=0.0), SCALE, CAP)
    target = tl.load(targets_ptr + row)
    log_total = tl.load(log_totals_ptr + row)
    probability = tl.exp2((x - tl.load(tops_ptr + row) - log_total) * LOG2_E)
    # This matmul may round a logit another way than the first did. So the two probabilities that
    # matter most come from saved values: the top one, if it is over a half, and the target's.
    probability = tl.where(probability > 0.5, tl.exp(-log_total), probability)
    at_target = tl.exp(-tl.load(losses_ptr + row)) - 1
    gradient = tl.where(col == (target - first).to(tl.int32), at_target, probability) * slope
    gradient *= tl.load(dloss_ptr) * SCALE
    tl.store(block_ptr, tl.where(target != ignore_index, gradient, 0.0), col < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def scale_and_round(
    total_ptr: tl.tensor,
    dloss_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < tl.cast(rows, tl.int64) * WIDTH
    total = tl.load(total_ptr + index, mask)
    # A mean over no label makes `dloss` infinite, and the gradients must still be zero.
    factor = tl.where(total == 0, 0.0, tl.load(dloss_ptr) * FACTOR)
    tl.store(out_ptr + index, total * factor, mask)


def by_rows(
    logits: Tensor,
    per_token: list[Tensor],
    vocabulary: int,
    variant: Variant,
    with_gradient: bool,
) -> None:
    """`per_token` has the targets, and room for each loss, top logit, and log-sum-exp below it.

    With `with_gradient`, the logits become their gradient times `GAIN / scale`.
    """
    launch = _rows_launch(vocabulary, logits.shape[1], variant, with_gradient)
    launch(len(logits), (logits, *per_token), variant.ignore_index)


def by_columns(
    logits: Tensor, per_token: list[Tensor], dloss: Tensor, first: int, variant: Variant
) -> None:
    """The true gradient for a part of the vocabulary, once `by_rows` has filled `per_token`."""
    tokens, width = logits.shape
    launch = _columns_launch(width, variant)
    blocks = cdiv(width, launch.settings["BLOCK"])
    launch(tokens * blocks, (logits, *per_token, dloss), variant.ignore_index, first)


def true_gradient(total: Tensor, dloss: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """From a float32 sum of what `by_rows` wrote, rounding once."""
    out = torch.empty_like(total, dtype=dtype)
    launch = _scale_launch(out.shape[1:].numel(), scale)
    launch(cdiv(out.numel(), launch.settings["BLOCK"]), (total, dloss, out), len(out))
    return out


@functools.cache
def _rows_launch(vocabulary: int, width: int, variant: Variant, with_gradient: bool) -> Launch:
    return Launch(
        cross_entropy_rows,
        VOCABULARY=vocabulary,
        WIDTH=width,
        SCALE=variant.scale,
        CAP=variant.cap,
        GAIN=GAIN if with_gradient else None,
        **tuning.rows_settings(vocabulary),
    )


@functools.cache
def _columns_launch(width: int, variant: Variant) -> Launch:
    constants = {"WIDTH": width, "SCALE": variant.scale, "CAP": variant.cap}
    return Launch(cross_entropy_columns, **constants, **tuning.columns_settings(width))


@functools.cache
def _scale_launch(width: int, scale: float) -> Launch:
    return Launch(scale_and_round, WIDTH=width, FACTOR=scale / GAIN, **tuning.SCALING)
