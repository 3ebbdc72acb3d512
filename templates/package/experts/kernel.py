"""The experts' forward and backward, as sequences of launches. Nothing here waits for the device.

Weights are (experts, outputs, inputs) with any strides. Other tensors are contiguous.
"""

from typing import Optional

from torch import Tensor

from .._support.projection import Projection
from . import stream_kernel, tuning
from .gates import Gate
from .matmul_kernel import multiply, outer_products
from .rows_kernel import gather, sum_by_expert, sum_by_token, through_gate
from .sort_kernel import Order, sort


def forward(
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    saved: Optional[Tensor] = None,
) -> Tensor:
    """`saved` receives the up projection's output for the backward pass: (slots, outputs)."""
    if saved is None and tuning.streams(index, up, down):
        return stream_kernel.forward(x, index, shares, up, down, gate)
    order = _sorted(x, index, up)
    hidden = multiply(x, up, order, gate, saved, gather=True)
    return sum_by_token(multiply(hidden, down, order), order, shares)


def backward(
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    index: Tensor,
    shares: Tensor,
    up: Projection,
    down: Projection,
    gate: Gate,
    wanted: list[str],
) -> dict[str, Tensor]:
    """The gradients that are `wanted`: "x", "shares", "up", "up_bias", "down" or "down_bias".

    Each buffer is dropped after its last use, so that the peak stays low.
    """
    order = _sorted(x, index, up)
    grads = {}
    sorts_dy = "down" in wanted or "down_bias" in wanted
    back = Projection(down.weight.mT)
    dhidden = multiply(gather(dy, order) if sorts_dy else dy, back, order, gather=not sorts_dy)
    steps = not {"x", "up", "up_bias"}.isdisjoint(wanted), "down" in wanted, "shares" in wanted
    dsaved, hidden, grads["shares"] = through_gate(
        dhidden, saved, shares, dy, down.bias, order, gate, steps
    )
    del dhidden
    if "x" in wanted:
        grads["x"] = sum_by_token(multiply(dsaved, Projection(up.weight.mT), order), order)
    if "up" in wanted:
        grads["up"] = _weight_gradient(up.weight, dsaved, gather(x, order), order)
    if "up_bias" in wanted:
        grads["up_bias"] = sum_by_expert(dsaved, order)
    del dsaved
    if sorts_dy:
        dy_rows = gather(dy, order)  # again: keeping it would raise the peak above stock's
        if "down" in wanted:
            grads["down"] = _weight_gradient(down.weight, dy_rows, hidden, order)
        if "down_bias" in wanted:
            grads["down_bias"] = sum_by_expert(dy_rows, order, shares)
    return grads


def _sorted(x: Tensor, index: Tensor, up: Projection) -> Order:
    experts = len(up.weight)
    return sort(index, experts, tuning.block_rows(index.numel(), experts, x.dtype))


def _weight_gradient(weight: Tensor, dy: Tensor, x: Tensor, order: Order) -> Tensor:
    """It has the weight's strides, or autograd would copy it."""
    if weight.stride(2) == 1:
        return outer_products(dy, x, order)
    return outer_products(x, dy, order).mT
