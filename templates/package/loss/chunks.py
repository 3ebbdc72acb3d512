"""The loss and its gradients, from a chunk of the logits at a time. The matmuls are Torch's.

The weight's gradient needs every token. It is either summed in a float32 buffer as the chunks of
tokens pass, or found later for a chunk of the vocabulary at a time, from logits computed again.

`hidden` is (tokens, inputs), and the head's outputs are the vocabulary.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from .._support.launch import cdiv
from .._support.projection import Projection
from . import kernel, tuning


def by_tokens(
    hidden: Tensor,
    head: Projection,
    targets: Tensor,
    variant: kernel.Variant,
    wanted: list[bool],
) -> list[Tensor]:
    """What `by_rows` finds for each token, then the `wanted` gradients of `hidden` and `head`.

    All are in float32, and the gradients are `kernel.GAIN / scale` times their true values.
    `hidden` has the dtype for the matmuls.
    """
    tokens, vocabulary = len(hidden), head.outputs()
    head = _aligned(head, hidden.dtype)
    new = torch.empty if tokens else torch.zeros
    dhidden, dweight, dbias = (
        new(shape, dtype=torch.float32, device=hidden.device) if want else None
        for shape, want in zip((hidden.shape, head.weight.shape, head.outputs()), wanted)
    )
    found = [hidden.new_empty(tokens, dtype=torch.float32) for _ in range(3)]
    size = _chunk_size(tokens, tuning.TOKENS if dweight is None else tuning.TOKENS_WHEN_SUMMING)
    buffer = hidden.new_empty(size * head.outputs())

    for start in range(0, tokens, size):
        x, *per_token = (t[start : start + size] for t in (hidden, targets, *found))
        logits = _linear_into(buffer, x, head)
        kernel.by_rows(logits, per_token, vocabulary, variant, any(wanted))
        if dhidden is not None:
            _matmul_into(dhidden[start : start + size], logits, head.weight)
        if dweight is not None:
            _matmul_into(dweight, logits.T, x, add=start > 0)
        if dbias is not None:
            dbias = logits.sum(0, dtype=torch.float32) + (dbias if start else 0)

    of_head = [total[:vocabulary] for total in (dweight, dbias) if total is not None]
    return found + ([] if dhidden is None else [dhidden]) + of_head


def weight_gradient(
    hidden: Tensor,
    head: Projection,
    per_token: list[Tensor],
    variant: kernel.Variant,
    dloss: Tensor,
) -> Tensor:
    """As in the stock head, one matmul sums over all tokens in float32, and rounds once."""
    weight, bias = head.weight, head.bias
    dweight = weight.new_empty(weight.shape)
    if not len(hidden):
        return dweight.zero_()
    size = cdiv(_chunk_size(len(weight), tuning.COLUMNS), 64) * 64
    buffer = hidden.new_empty(len(hidden) * size)
    for first in range(0, len(weight), size):
        part = slice(first, first + size)
        rows = Projection(weight[part], None if bias is None else bias[part])
        logits = _linear_into(buffer, hidden, _aligned(rows, hidden.dtype))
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


def _aligned(head: Projection, dtype: torch.dtype) -> Projection:
    """Cast, and padded if rows of logits would be unaligned: that makes matmuls far slower."""
    weight, bias = head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)
    if head.outputs() % 8 == 0:
        return Projection(weight, bias)
    more = -head.outputs() % 64
    padded_bias = None if bias is None else F.pad(bias, (0, more))
    return Projection(F.pad(weight, (0, 0, 0, more)), padded_bias)


def _linear_into(buffer: Tensor, x: Tensor, head: Projection) -> Tensor:
    out = buffer[: len(x) * head.outputs()].view(len(x), head.outputs())
    if head.bias is None:
        return torch.mm(x, head.weight.T, out=out)
    return torch.addmm(head.bias, x, head.weight.T, out=out)


def _matmul_into(total: Tensor, a: Tensor, b: Tensor, add: bool = False) -> None:
    """`a @ b`, written or added to the float32 `total` without being rounded to 16 bits."""
    if a.is_cpu or a.dtype == torch.float32:  # only the interpreter gets here on a CPU
        torch.addmm(total, a.float(), b.float(), beta=int(add), out=total)
    else:
        torch.addmm(total, a, b, torch.float32, beta=int(add), out=total)


@torch.compiler.assume_constant_result
def has_float32_output(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Torch's matmul can write float32 there. If not, the stock loss is faster."""
    return device.type == "cpu" or dtype == torch.float32 or _try_float32_output(device, dtype)


@functools.cache
def _try_float32_output(device: torch.device, dtype: torch.dtype) -> bool:
    a = torch.zeros(16, 16, device=device, dtype=dtype)
    try:
        _matmul_into(a.float(), a, a)
    except RuntimeError:
        return False
    return True
