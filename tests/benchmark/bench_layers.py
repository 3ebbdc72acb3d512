"""Hand-written kernels in plain PyTorch: a norm, a norm + MLP fusion, and a rotary function."""

import torch
from torch import nn
from transformers import Concatenate, WeightConverter
from transformers.conversion_mapping import WeightRenaming


def _normed(x, scale):
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Norm(nn.Module):
    def forward(self, hidden_states):
        return _normed(hidden_states, self.weight)


class Rope(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        def rotated(x):
            first, second = x.chunk(2, dim=-1)
            return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

        return rotated(q), rotated(k)


class Fusion(nn.Module):
    def forward(self, hidden_states):
        gate, up = self.gate_up_proj(_normed(hidden_states, self.scale)).chunk(2, dim=-1)
        return self.down_proj(nn.functional.silu(gate) * up)


class FusionLayout(nn.Module):
    conversion_mapping = (
        WeightRenaming("post_attention_layernorm.weight", "post_attention_layernorm.scale"),
        WeightRenaming("mlp.down_proj.weight", "post_attention_layernorm.down_proj.weight"),
        WeightConverter(
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            "post_attention_layernorm.gate_up_proj.weight",
            [Concatenate(dim=0)],
        ),
    )

    def __init__(self, norm, mlp):
        super().__init__()
        self.scale = nn.Parameter(torch.empty_like(norm.weight))
        self.gate_up_proj = nn.Linear(mlp.hidden_size, 2 * mlp.intermediate_size, bias=False)
        self.down_proj = mlp.down_proj

    forward = Fusion.forward
