"""The loss and its gradients, from a chunk of the logits at a time. The matmuls are Torch's.

The weight's gradient needs every token. It is either summed in a float32 buffer as the chunks of
tokens pass, or found later for a chunk of the vocabulary at a time, from logits computed again.
"""

from typing import Optional

import torch
from torch import Tensor
from torch.nn import functional as F

from .._support.launch import cdiv
from . import kernel

# The sizes of chunks, measured on an H100. Each chunk of tokens that adds to the weight's gradient
# reads and writes all of it, so those are larger.
TOKENS = 1024
TOKENS_WHEN_SUMMING = 4096
COLUMNS = 16384


def recomputes(hidden: Tensor, weight: Tensor) -> bool:
    """Whether one more matmul is a good price for the float32 buffer.

    It is if that takes a few milliseconds at most, and the buffer would be much of what a training
    step holds, as it is when the vocabulary is far larger than the batch.
    """
    return hidden.numel() <= 6 * 2**20 and len(weight) > 64 * len(hidden)


def by_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    targets: Tensor,
    variant: kernel.Variant,
    wanted: list[bool],
) -> list[Tensor]:
    """What `by_rows` finds for each token, then the `wanted` gradients of the first three inputs.

    All are in float32, and the gradients are `kernel.GAIN / scale` times their true values.
    `hidden` has the dtype for the matmuls.
    """
    tokens, vocabulary = len(hidden), len(weight)
    weight, bias = _aligned(weight, bias, hidden.dtype)
    new = torch.empty if tokens else torch.zeros
    dhidden, dweight, dbias = (
        new(shape, dtype=torch.float32, device=hidden.device) if want else None
        for shape, want in zip((hidden.shape, weight.shape, len(weight)), wanted)
    )
    found = [hidden.new_empty(tokens, dtype=torch.float32) for _ in range(3)]
    size = _chunk_size(tokens, TOKENS if dweight is None else TOKENS_WHEN_SUMMING)
    buffer = hidden.new_empty(size * len(weight))

    for start in range(0, tokens, size):
        x, *per_token = (t[start : start + size] for t in (hidden, targets, *found))
        logits = _linear_into(buffer, x, weight, bias)
        kernel.by_rows(logits, per_token, vocabulary, variant, any(wanted))
        if dhidden is not None:
            _matmul_into(dhidden[start : start + size], logits, weight)
        if dweight is not None:
            _matmul_into(dweight, logits.T, x, add=start > 0)
        if dbias is not None:
            dbias = logits.sum(0, dtype=torch.float32) + (dbias if start else 0)

    of_head = [total[:vocabulary] for total in (dweight, dbias) if total is not None]
    return found + ([] if dhidden is None else [dhidden]) + of_head


def weight_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    per_token: list[Tensor],
    variant: kernel.Variant,
    dloss: Tensor,
) -> Tensor:
    """As in the stock head, one matmul sums over all tokens in float32, and rounds once."""
    dweight = weight.new_empty(weight.shape)
    if not len(hidden):
        return dweight.zero_()
    size = cdiv(_chunk_size(len(weight), COLUMNS), 64) * 64
    buffer = hidden.new_empty(len(hidden) * size)
    for first in range(0, len(weight), size):
        part = slice(first, first + size)
        head = _aligned(weight[part], None if bias is None else bias[part], hidden.dtype)
        logits = _linear_into(buffer, hidden, *head)
        kernel.by_columns(logits, per_token, dloss, first, variant)
        out = dweight[part]
        if out.dtype == hidden.dtype:
            torch.mm(logits.T[: len(out)], hidden, out=out)
        else:  # under autocast
            out.copy_(logits.T[: len(out)] @ hidden)
    return dweight


def _chunk_size(length: int, most: int) -> int:
    """For two or more chunks of nearly one size. Long ones fill whole tiles of a matmul."""
    size = max(1, cdiv(length, max(2, cdiv(length, most))))
    return size if size < 256 else cdiv(size, 128) * 128


def _aligned(
    weight: Tensor, bias: Optional[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Optional[Tensor]]:
    """Cast, and padded if rows of logits would be unaligned: that makes matmuls far slower."""
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if len(weight) % 8 == 0:
        return weight, bias
    more = -len(weight) % 64
    return F.pad(weight, (0, 0, 0, more)), None if bias is None else F.pad(bias, (0, more))


def _linear_into(buffer: Tensor, x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    out = buffer[: len(x) * len(weight)].view(len(x), len(weight))
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


def _matmul_into(total: Tensor, a: Tensor, b: Tensor, add: bool = False) -> None:
    """`a @ b`, written or added to the float32 `total` without being rounded to 16 bits."""
    if _has_float32_output(a):
        torch.addmm(total, a, b, torch.float32, beta=int(add), out=total)
    else:
        torch.addmm(total, a.float(), b.float(), beta=int(add), out=total)


def _has_float32_output(a: Tensor) -> bool:
    """Whether Torch's matmul of 16-bit tensors like `a` can write float32."""
    if a.dtype == torch.float32 or not a.is_cuda or torch.version.hip:
        return False
    return a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device) >= (8, 0)
