"""A head and its cross-entropy as one op, which holds only a chunk of the logits at a time."""

from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.projection import Projection
from .._support.runtime import fall_back, opaque, use_kernel
from . import reference

if backend.AVAILABLE:
    from . import chunks, kernel, tuning


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    targets: Tensor,
    ignore_index: int = -100,
    scale: float = 1.0,
    cap: Optional[float] = None,
) -> Tensor:
    """The cross-entropy of `scale * linear(hidden, weight, bias)`, summed over tokens in float32.

    `hidden` is (tokens, inputs), `weight` is (vocabulary, inputs) and `targets` is (tokens,).
    With `cap`, a logit x becomes `cap * tanh(x / cap)`.
    """
    dtype = matmul_dtype(hidden, weight, bias)
    if not (use_kernel(hidden, weight, bias) and _fits(hidden, targets, dtype)):
        return reference.linear_cross_entropy(
            hidden, weight, bias, targets, ignore_index, scale, cap
        )
    hidden, targets = _labelled(hidden, targets, ignore_index, len(weight))
    tensors = hidden.to(dtype).contiguous(), weight, bias
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
    return _Loss.apply(*tensors, targets.contiguous(), ignore_index, scale, cap, wanted)


def matmul_dtype(hidden: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Optional[torch.dtype]:
    """The dtype of `linear(hidden, weight, bias)`, or None where that is an error."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device) and hidden.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    agree = hidden.dtype == weight.dtype and (bias is None or bias.dtype == weight.dtype)
    return hidden.dtype if agree else None


def _fits(hidden: Tensor, targets: Tensor, dtype: Optional[torch.dtype]) -> bool:
    if dtype is None or targets.dtype != torch.int64 or targets.shape != hidden.shape[:-1]:
        return fall_back("the loss takes one dtype, and one int64 target for each row")
    if not use_kernel(hidden.new_empty(0, dtype=dtype)):  # which autocast may have chosen
        return False
    if not chunks.has_float32_output(hidden.device, dtype):
        return fall_back(f"Torch has no matmul from {dtype} to float32 on this GPU")
    return hidden.ndim == 2 or fall_back("the loss takes a matrix of hidden states")


def _labelled(
    hidden: Tensor, targets: Tensor, ignore_index: int, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """The tokens that have a label. Counting them waits for the GPU once.

    A graph has fixed shapes, so there all are kept, and a target out of bounds gives a NaN loss.
    """
    capturing = torch.compiler.is_compiling() or (
        targets.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    if capturing or not len(targets):
        return hidden, targets
    labels = targets.cpu()  # one copy takes less of the host's time than a launch for each step
    labelled = labels != ignore_index
    low, high = map(int, (labels * labelled).aminmax())
    if low < 0 or high >= vocabulary:
        raise IndexError(f"Target {low if low < 0 else high} is out of bounds.")
    if int(labelled.sum()) > len(targets) * 63 // 64:  # too few are ignored to pay for a copy
        return hidden, targets
    kept = labelled.nonzero()[:, 0].to(targets.device)
    return hidden.index_select(0, kept), targets.index_select(0, kept)


def _results(hidden: Tensor, *rest: Any) -> list[Tensor]:
    shapes = [tensor.shape for tensor, want in zip((hidden, *rest), rest[-1]) if want]
    return [hidden.new_empty(s, dtype=torch.float32) for s in [hidden.shape[:1]] * 3 + shapes]


@opaque(_results)
def _loss_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    targets: Tensor,
    ignore_index: int,
    scale: float,
    cap: Optional[float],
    wanted: list[bool],
) -> list[Tensor]:
    variant = kernel.Variant(ignore_index, scale, cap)
    return chunks.by_tokens(hidden, Projection(weight, bias), targets, variant, wanted)


@opaque(lambda hidden, weight, *rest: weight.new_empty(weight.shape))
def _loss_weight_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Optional[Tensor],
    per_token: list[Tensor],
    dloss: Tensor,
    ignore_index: int,
    scale: float,
    cap: Optional[float],
) -> Tensor:
    variant = kernel.Variant(ignore_index, scale, cap)
    return chunks.weight_gradient(hidden, Projection(weight, bias), per_token, variant, dloss)


@opaque(lambda total, dloss, scale, dtype: torch.empty_like(total, dtype=dtype))
def _loss_scaled(total: Tensor, dloss: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return kernel.true_gradient(total, dloss, scale, dtype)


def _reference(hidden: Tensor, weight: Tensor, bias: Optional[Tensor], *rest: Any) -> Tensor:
    """`rest` is the targets, the other saved tensors, and the three settings."""
    head = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    return reference.linear_cross_entropy(hidden, *head, rest[0], *rest[-3:])


class _Loss(torch.autograd.Function):
    """The forward pass finds gradients too, while it has each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Optional[Tensor],
        targets: Tensor,
        ignore_index: int,
        scale: float,
        cap: Optional[float],
        wanted: list[bool],
    ) -> Tensor:
        ctx.settings = ignore_index, scale, cap
        ctx.recomputes = wanted[1] and tuning.recomputes(hidden, weight)
        ctx.summed = [wanted[0], wanted[1] and not ctx.recomputes, wanted[2]]
        found = _loss_forward(hidden, weight, bias, targets, ignore_index, scale, cap, ctx.summed)
        ctx.save_for_backward(hidden, weight, bias, targets, *found)
        return found[0].sum()

    @staticmethod
    @backward_or_reference(_reference)
    def backward(ctx: Any, dloss: Tensor) -> tuple[Optional[Tensor], ...]:
        hidden, weight, bias, targets, losses, tops, log_totals, *totals = ctx.saved_tensors
        scale = ctx.settings[1]
        dhidden = _loss_scaled(totals[0], dloss, scale, hidden.dtype) if ctx.summed[0] else None
        dbias = _loss_scaled(totals[-1], dloss, scale, bias.dtype) if ctx.summed[2] else None
        dweight = None
        if ctx.summed[1]:
            dweight = _loss_scaled(totals[1 if ctx.summed[0] else 0], dloss, scale, weight.dtype)
        elif ctx.recomputes:
            per_token = [targets, losses, tops, log_totals]
            dweight = _loss_weight_gradient(hidden, weight, bias, per_token, dloss, *ctx.settings)
        return dhidden, dweight, dbias, None, None, None, None, None
