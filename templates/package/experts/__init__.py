"""A mixture's experts: each token goes through those it chose, and their outputs are summed."""

from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference
from .._support.moe import has_chosen_kernel, is_offloaded
from .._support.runtime import autocasts, contiguous, fall_back, needs_grad, opaque, use_kernel
from . import reference
from .gates import Gate, find_gate

if backend.AVAILABLE:
    from . import kernel

__all__ = ["Gate", "direct_weights", "find_gate", "mix", "weights_of"]

Weights = tuple[Tensor, Optional[Tensor], Tensor, Optional[Tensor]]
_INPUTS = ("x", "index", "shares", "up", "up_bias", "down", "down_bias")


def weights_of(experts: Any) -> Weights:
    """A stock module's weights and biases, viewed as `mix` takes them. Nothing is copied."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, first), experts.down_proj
    if experts.is_transposed:
        up, down = up.mT, down.mT
    if experts.has_bias:
        return up, getattr(experts, f"{first}_bias"), down, experts.down_proj_bias
    return up, None, down, None


def direct_weights(experts: Any, x: Tensor) -> Optional[Weights]:
    """`weights_of(experts)` if the kernels may take them, or None if the stock code must run."""
    if has_chosen_kernel(experts) or not use_kernel(x) or x.shape[0] == 0:
        return None
    if experts.kernel_gate is None:
        reason = "there is no kernel for these experts' gate"
    elif hasattr(experts, "parametrizations") or is_offloaded(experts):
        reason = "the experts are offloaded, or under an adapter"
    elif not use_kernel(x, *(weights := weights_of(experts))):
        return None
    elif not _in_one_dtype(x, weights) or autocasts(x):
        reason = "the experts' weights and input aren't in the dtype that they compute in"
    else:
        return weights
    fall_back(reason)
    return None


def mix(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Tensor,
    up_bias: Optional[Tensor],
    down: Tensor,
    down_bias: Optional[Tensor],
    gate: Gate,
) -> Tensor:
    """The sum of `shares[t, k] * down(gate(up(x[t])))` over the experts `index[t, k]`.

    Weights are (experts, outputs, inputs), with any strides. An index that names no expert adds
    nothing, which is how expert parallelism marks one that is elsewhere.
    """
    weights = up, up_bias, down, down_bias
    _require_shapes(x, index, shares, weights, gate)
    runs = use_kernel(x, shares, *weights) and _in_one_dtype(x, weights)
    if not (runs and index.numel() and x.numel()):
        return reference.mix(x, index, shares, *weights, gate)
    tensors = (x.contiguous(), index.contiguous(), shares.contiguous())
    weights = up, contiguous(up_bias), down, contiguous(down_bias)
    if needs_grad(x, shares, *weights):
        return _Mix.apply(*tensors, *weights, gate)
    return _experts_forward(*tensors, *weights, *gate, False)[0]


def _in_one_dtype(x: Tensor, weights: Weights) -> bool:
    return all(weight is None or weight.dtype == x.dtype for weight in weights)


def _require_shapes(x: Tensor, index: Tensor, shares: Tensor, weights: Weights, gate: Gate) -> None:
    up, up_bias, down, down_bias = weights
    experts, outer, inner = down.shape
    both = inner * (2 if gate.pairing else 1)
    if not (
        index.ndim == 2
        and x.shape == (index.shape[0], outer)
        and shares.shape == index.shape
        and up.shape == (experts, both, outer)
        and (up_bias is None or up_bias.shape == (experts, both))
        and (down_bias is None or down_bias.shape == (experts, outer))
    ):
        shapes = [tuple(tensor.shape) for tensor in (x, index, shares, up, down)]
        raise ValueError(f"The tokens, their choices and the experts don't fit together: {shapes}.")


def _outputs(x: Tensor, index: Tensor, shares: Tensor, up: Tensor, *rest: Any) -> list[Tensor]:
    saved = [x.new_empty((index.numel(), up.shape[1]))] if rest[-1] else []
    return [x.new_empty(x.shape), *saved]


def _gradients(dy: Tensor, saved: Tensor, *arguments: Any) -> list[Tensor]:
    def like(tensor: Tensor) -> Tensor:
        if tensor.ndim == 3 and tensor.stride(2) != 1:
            return tensor.new_empty(tensor.mT.shape).mT
        return tensor.new_empty(tensor.shape)

    return [like(tensor) for tensor, wanted in zip(arguments, arguments[-1]) if wanted]


# The kernels are chosen by the number of tokens inside the op, so one graph serves every size.
@opaque(_outputs)
def _experts_forward(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Tensor,
    up_bias: Optional[Tensor],
    down: Tensor,
    down_bias: Optional[Tensor],
    name: str,
    pairing: Optional[str],
    settings: Sequence[float],
    for_backward: bool,
) -> list[Tensor]:
    gate = Gate(name, pairing, tuple(settings))
    saved = [x.new_empty((index.numel(), up.shape[1]))] if for_backward else []
    return [kernel.forward(x, index, shares, up, up_bias, down, down_bias, gate, *saved), *saved]


@opaque(_gradients)
def _experts_backward(
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Tensor,
    up_bias: Optional[Tensor],
    down: Tensor,
    down_bias: Optional[Tensor],
    name: str,
    pairing: Optional[str],
    settings: Sequence[float],
    needed: Sequence[bool],
) -> list[Tensor]:
    gate = Gate(name, pairing, tuple(settings))
    wanted = [argument for argument, is_needed in zip(_INPUTS, needed) if is_needed]
    tensors = dy.contiguous(), saved, x, index, shares, up, down, down_bias
    grads = kernel.backward(*tensors, gate, wanted)
    return [grads[argument] for argument in wanted]


def _mix_again(*kept: Any) -> Tensor:
    x, index, shares, up, up_bias, down, down_bias, _saved, gate = kept
    return reference.mix(x, index, shares, up, up_bias, down, down_bias, gate)


class _Mix(torch.autograd.Function):
    """Keeps the up projection's output and no other activation."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        index: Tensor,
        shares: Tensor,
        up: Tensor,
        up_bias: Optional[Tensor],
        down: Tensor,
        down_bias: Optional[Tensor],
        gate: Gate,
    ) -> Tensor:
        tensors = x, index, shares, up, up_bias, down, down_bias
        y, saved = _experts_forward(*tensors, *gate, True)
        ctx.save_for_backward(*tensors, saved)
        ctx.settings = (gate,)
        return y

    @staticmethod
    @backward_or_reference(_mix_again)
    def backward(ctx: Any, dy: Tensor) -> tuple[Optional[Tensor], ...]:
        *tensors, saved = ctx.saved_tensors
        needed = ctx.needs_input_grad[:7]
        grads = iter(_experts_backward(dy, saved, *tensors, *ctx.settings[0], needed))
        return *(next(grads) if is_needed else None for is_needed in needed), None
