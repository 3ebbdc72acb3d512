"""The layers that Transformers loads.

A kernel class holds only `forward`. Its `...Layout`, if it has one, owns the parameters.
"""

import torch
from torch import Tensor, nn

from ._support.imports import note_import_error
from ._support.layout_base import LayoutBase
from ._support.replaced_class import find_stock_class, rebuilt
from ._support.stock import Stock, stands_in
from ._support.stock_names import accept_stock_names
from .rms_norm import rms_norm

try:
    from transformers.core_model_loading import WeightRenaming

    HAS_TRANSFORMERS = True
except ImportError:  # the package has to import without Transformers
    HAS_TRANSFORMERS = False
    note_import_error()


class CustomRMSNorm(nn.Module):
    """What `Qwen3RMSNorm` computes, in one launch."""

    has_backward = True
    can_torch_compile = True

    @stands_in(Stock())
    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.scale, self.variance_epsilon, cast_first=True)


class CustomRMSNormLayout(LayoutBase):
    """Built in place of `Qwen3RMSNorm`. Owns the parameters."""

    if HAS_TRANSFORMERS:
        # Use literal names, not regexes: `save_pretrained` runs these rules in reverse.
        conversion_mapping = (WeightRenaming("norm.weight", "norm.scale"),)

    def __init__(self, hidden_size, eps: float = 1e-06) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps
        find_stock_class(self, hidden_size, eps)
        accept_stock_names(self)

    def as_stock(self) -> nn.Module:
        return rebuilt(self, weight=self.scale, variance_epsilon=self.variance_epsilon)

    @property
    def weight(self) -> Tensor:
        """An alias under the stock name, because Transformers reads it."""
        return self.scale

    forward = CustomRMSNorm.forward  # `train()` runs the Layout's own forward
