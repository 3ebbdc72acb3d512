"""The layers that Transformers loads.

A kernel class holds only `forward`. Its `...Layout`, if it has one, owns the parameters.
"""

from torch import Tensor, nn

from ._support.imports import note_import_error
from ._support.layout import join_model, merged_linear
from ._support.layout_base import LayoutBase
from ._support.stock import Stock, as_built, stands_in
from ._support.stock_view import InTurn, stock_view, unmerged
from .mlp import activation_name, project
from .norm_mlp import norm_project

try:
    from transformers import WeightConverter
    from transformers.core_model_loading import WeightRenaming

    from ._support.conversion import ConcatenateRows

    HAS_TRANSFORMERS = True
except ImportError:  # the package has to import without Transformers
    HAS_TRANSFORMERS = False
    note_import_error()


class RMSNormMLP(nn.Module):
    """`mlp(post_attention_layernorm(x))`."""

    has_backward = True
    can_torch_compile = True

    @stands_in()
    def forward(self, hidden_states: Tensor) -> Tensor:
        hidden = norm_project(
            hidden_states,
            self.scale,
            self.variance_epsilon,
            self.gate_up_proj,
            self.activation,
            gated=True,
            cast_first=True,
        )
        return project(hidden, self.down_proj)


class RMSNormMLPLayout(LayoutBase):
    """Built in place of `post_attention_layernorm`. Owns the parameters of both."""

    if HAS_TRANSFORMERS:
        # Use literal names, not regexes: `save_pretrained` runs these rules in reverse.
        conversion_mapping = (
            WeightRenaming("post_attention_layernorm.weight", "post_attention_layernorm.scale"),
            WeightConverter(
                ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
                "post_attention_layernorm.gate_up_proj.weight",
                [ConcatenateRows()],
            ),
            WeightRenaming("mlp.down_proj.weight", "post_attention_layernorm.down_proj.weight"),
        )

    def __init__(self, norm: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.scale = norm.weight
        self.variance_epsilon = norm.variance_epsilon
        self.gate_up_proj = merged_linear(mlp.gate_proj, mlp.up_proj, bias=False)
        self.down_proj = mlp.down_proj
        self.activation = activation_name(mlp.act_fn)
        # The stock modules, without their layers. They must not become children of this one.
        moved = dict.fromkeys(["gate_proj", "up_proj", "down_proj"], nn.Identity())
        vars(self).update(stock_norm=stock_view(norm, {}), stock_mlp=stock_view(mlp, moved))
        self.stock = Stock(
            skips={
                "stock_norm": Stock(),
                "stock_mlp": Stock(skips=as_built(self.stock_mlp, ["act_fn"])),
            }
        )
        join_model(self, fusion=True)

    def as_stock(self) -> nn.Module:
        of_norm = {"weight": self.scale, "variance_epsilon": self.variance_epsilon}
        of_mlp = {
            **unmerged(self.gate_up_proj, ["gate_proj", "up_proj"]),
            "down_proj": self.down_proj,
            "training": self.training,
        }
        return InTurn(stock_view(self.stock_norm, of_norm), stock_view(self.stock_mlp, of_mlp))

    @property
    def weight(self) -> Tensor:
        """An alias under the stock name, because Transformers reads it."""
        return self.scale

    forward = RMSNormMLP.forward  # `train()` runs the Layout's own forward
