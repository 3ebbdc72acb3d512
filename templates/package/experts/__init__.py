"""A mixture's experts: each token goes through those it chose, and their outputs are summed."""

import sys
from collections.abc import Sequence
from typing import Any, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.assumptions import settings_of
from .._support.autograd import backward_or_reference
from .._support.moe import is_offloaded
from .._support.projection import Projection, flatten, unflatten
from .._support.runtime import autocasts, contiguous, fall_back, needs_grad, opaque, use_kernel
from .._support.stock import Stock, as_built, has_own_code, is_stock
from . import reference
from .gates import Gate, find_gate

if backend.AVAILABLE:
    from . import kernel, tuning

__all__ = ["Gate", "describe_experts", "direct_weights", "find_gate", "mix", "weights_of"]

Weights = tuple[Projection, Projection]  # up and down
_INPUTS = ("x", "index", "shares", "up", "up_bias", "down", "down_bias")
_INTERFACE = "transformers.integrations.moe"
_DEFAULT = Stock(f"{_INTERFACE}.auto_experts_forward")


def describe_experts(experts: Any, own_gates: Sequence[Gate] = ()) -> None:
    """Note the module's gate, and what the kernels take for granted with it."""
    methods = "forward", "_apply_gate"
    is_known = has_own_code(type(experts), methods)
    experts.kernel_gate = find_gate(experts, own_gates) if is_known else None
    skips = as_built(experts, dict(experts.named_children()))
    experts.stock = Stock(None, settings_of(experts), skips, methods)


def weights_of(experts: Any) -> Weights:
    """A stock module's weights and biases, viewed as `mix` takes them. Nothing is copied."""
    projections = []
    for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
        weight = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        projections.append(Projection(weight.mT if experts.is_transposed else weight, bias))
    return projections[0], projections[1]


def direct_weights(experts: Any, x: Tensor, index: Tensor) -> Optional[Weights]:
    """`weights_of(experts)` if the kernels may take them, or None if the stock code must run."""
    if not (_has_the_default(experts) and use_kernel(x)):
        return None
    if experts.kernel_gate is None:
        reason = "there is no kernel for these experts' gate"
    elif hasattr(experts, "parametrizations") or is_offloaded(experts):
        reason = "the experts are offloaded, or under an adapter"
    elif not use_kernel(x, *flatten(weights := weights_of(experts))):
        return None
    elif not _in_one_dtype(x, weights) or autocasts(x):
        reason = "the experts' weights and input aren't in the dtype that they compute in"
    elif not (backend.has_tensor_cores(x.get_device()) or _can_stream(index, weights)):
        reason = "Triton's grouped matmuls have no tensor cores on this GPU"
    else:
        return weights
    fall_back(reason)
    return None


def _has_the_default(experts: Any) -> bool:
    """The kernels stand in for the default `experts_implementation`, and for no chosen one."""
    if experts.config._experts_implementation not in (None, "auto"):
        return False
    return is_stock(sys.modules[_INTERFACE].ALL_EXPERTS_FUNCTIONS["auto"], _DEFAULT)


def _can_stream(index: Tensor, weights: Weights) -> bool:
    return not torch.is_grad_enabled() and tuning.streams(index, *weights)


def mix(
    x: Tensor, index: Tensor, shares: Tensor, up: Projection, down: Projection, gate: Gate
) -> Tensor:
    """The sum of `shares[t, k] * down(gate(up(x[t])))` over the experts `index[t, k]`.

    `x` and the result are (tokens, width), and `index` and `shares` are (tokens, top_k). Weights
    are (experts, outputs, inputs), with any strides. An index that names no expert adds nothing,
    which is how expert parallelism marks one that is elsewhere.
    """
    _require_shapes(x, index, shares, up, down, gate)
    runs = use_kernel(x, shares, *flatten([up, down])) and _in_one_dtype(x, (up, down))
    if not (runs and index.numel() and x.numel()):
        return reference.mix(x, index, shares, up, down, gate)
    tensors = (x.contiguous(), index.contiguous(), shares.contiguous())
    weights = up.weight, contiguous(up.bias), down.weight, contiguous(down.bias)
    if needs_grad(x, shares, *weights):
        return _Mix.apply(*tensors, *weights, gate)
    return _experts_forward(*tensors, *weights, *gate, False)[0]


def _in_one_dtype(x: Tensor, weights: Weights) -> bool:
    return all(weight is None or weight.dtype == x.dtype for weight in flatten(weights))


def _require_shapes(
    x: Tensor, index: Tensor, shares: Tensor, up: Projection, down: Projection, gate: Gate
) -> None:
    experts, outer, inner = down.weight.shape
    both = inner * (2 if gate.pairing else 1)
    if not (
        index.ndim == 2
        and x.shape == (index.shape[0], outer)
        and shares.shape == index.shape
        and up.weight.shape == (experts, both, outer)
        and (up.bias is None or up.bias.shape == (experts, both))
        and (down.bias is None or down.bias.shape == (experts, outer))
    ):
        shapes = [tuple(tensor.shape) for tensor in (x, index, shares, up.weight, down.weight)]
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
    layers = Projection(up, up_bias), Projection(down, down_bias)
    return [kernel.forward(x, index, shares, *layers, gate, *saved), *saved]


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
    layers = Projection(up, up_bias), Projection(down, down_bias)
    grads = kernel.backward(dy.contiguous(), saved, x, index, shares, *layers, gate, wanted)
    return [grads[argument] for argument in wanted]


def _mix_again(*kept: Any) -> Tensor:
    x, index, shares, *weights, _saved, gate = kept
    up, down = unflatten(weights)
    return reference.mix(x, index, shares, up, down, gate)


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
