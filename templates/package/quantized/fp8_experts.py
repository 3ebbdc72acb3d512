"""Block FP8 experts, which the quantiser builds in place of a model's own. For inference."""

from functools import partial
from typing import Any, Optional

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import (
    ALL_FP8_EXPERTS_FUNCTIONS,
    FP8Experts,
    fp8_auto_experts_forward,
)

from .._support import backend
from .._support.layout_base import LayoutBase
from .._support.moe import is_offloaded, take_over
from .._support.projection import Projection
from .._support.runtime import autocasts, needs_grad, use_kernel
from .._support.stock import stands_in
from .._support.switch import when_loaded
from ..experts import describe_experts
from ..experts.gates import Gate
from .fp8 import fp8_layer

if backend.AVAILABLE:
    from ..experts import kernel, tuning
    from . import experts_kernel


def read_fp8_experts(block: nn.Module, path: str) -> None:
    """Call this in the `prepare` of the Layout that has the experts at `path`."""
    gate = getattr(dict(block.named_modules()).get(path), "kernel_gate", None)
    when_loaded(block, partial(_take_over, path, [gate] if gate else []))


def _take_over(path: str, own_gates: list[Gate], block: nn.Module, model: Any) -> None:
    if experts := take_over(block, path, FusedFP8Experts):
        describe_experts(experts, own_gates)


class FusedFP8Experts(FP8Experts, LayoutBase):
    @stands_in()
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tensors = hidden_states, top_k_index, top_k_weights
        if self._may_read(*tensors):
            up = self._read("gate_up_proj" if self.has_gate else "up_proj")
            if up and (down := self._read("down_proj")):
                body = experts_kernel if tuning.streams(top_k_index, up, down) else kernel
                return body.forward(*map(Tensor.contiguous, tensors), up, down, self.kernel_gate)
        return super().forward(*tensors)

    def _may_read(self, x: Tensor, index: Tensor, shares: Tensor) -> bool:
        return (
            not (torch.compiler.is_compiling() or needs_grad(x, shares) or autocasts(x))
            and self.config._experts_implementation in (None, "auto")
            and ALL_FP8_EXPERTS_FUNCTIONS["auto"] is fp8_auto_experts_forward
            and self.kernel_gate is not None
            and not (hasattr(self, "parametrizations") or is_offloaded(self))
            and (x.shape, shares.shape) == ((len(index), self.hidden_dim), index.shape)
            and index.numel() > 0
            and use_kernel(x, shares)
        )

    def _read(self, name: str) -> Optional[Projection]:
        """The scales are those of one tall matrix, so no block may span two experts."""
        weight, blocks = getattr(self, name), self.block_size
        layer = fp8_layer(weight, getattr(self, f"{name}_scale_inv"), blocks)
        if layer is None or layer.packing is None or not blocks or weight.shape[1] % blocks[0]:
            return None
        return layer._replace(weight=layer.packing.tensors[0])  # for its shape and strides
