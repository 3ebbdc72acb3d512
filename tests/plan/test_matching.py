"""Recipes go by what a module computes, and never by its name."""

import pytest
import torch
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from kernelgen.model import resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.plan.probing import NoMatch
from kernelgen.recipes.mlp.match import match_mlps
from kernelgen.recipes.norm.match import match_norm


@pytest.mark.parametrize(
    ("module", "centered", "offset", "cast_first", "weight", "bias", "eps"),
    [
        (LlamaRMSNorm(8, 3e-6), False, 0, True, "weight", None, 3e-6),
        (Olmo2RMSNorm(8), False, 0, False, "weight", None, 1e-6),
        (GemmaRMSNorm(8), False, 1, False, "weight", None, 1e-6),
        (T5LayerNorm(8), False, 0, True, "weight", None, 1e-6),
        (CohereLayerNorm(8), True, 0, False, "weight", None, 1e-5),
        (CohereLayerNorm((3, 8)), True, 0, False, "weight", None, 1e-5),
        (OlmoLayerNorm(8), True, 0, False, None, None, 1e-5),
        (nn.LayerNorm(8, 1e-12), True, 0, False, "weight", "bias", 1e-12),
    ],
)
def test_norm_variants(module, centered, offset, cast_first, weight, bias, eps):
    norm = match_norm(module)
    found = norm.centered, norm.offset, norm.cast_first, norm.weight, norm.bias, norm.eps
    assert found == (centered, offset, cast_first, weight, bias, eps)


class EpsOutsideTheRoot(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class Clamped(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-500, 500))


@pytest.mark.parametrize(
    "module", [EpsOutsideTheRoot(8), Clamped(8), nn.LayerNorm((2, 8)), nn.GroupNorm(2, 8)]
)
def test_near_misses_are_no_norm(module):
    with pytest.raises(NoMatch):
        match_norm(module)


def mlp_of(model_type, **config):
    source = resolve_model(model_type)
    source.config.update(config)
    facts = Facts(source)
    return facts, facts.find_class("MLP")


@pytest.mark.parametrize(
    ("typed", "activation"),
    [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("relu", "relu"), ("relu2", "relu2")],
)
def test_the_config_decides_the_activation_and_the_biases(typed, activation):
    mlp = match_mlps(*mlp_of("llama", hidden_act=typed, mlp_bias=True))
    assert (mlp.first, mlp.activation, mlp.bias) == (("gate_proj", "up_proj"), activation, True)


def test_dropout_is_found_as_a_module_and_as_a_function():
    assert match_mlps(*mlp_of("gpt2")).outer_dropout == "dropout.p"
    assert match_mlps(*mlp_of("starcoder2")).outer_dropout == "residual_dropout"


def test_a_step_with_no_kernel_is_kept_as_a_module():
    assert match_mlps(*mlp_of("bitnet")).middle == "ffn_sub_norm"


def test_an_unknown_activation_is_no_match():
    with pytest.raises(NoMatch):
        match_mlps(*mlp_of("llama", hidden_act="mish"))


def test_probing_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    match_norm(LlamaRMSNorm(8))
    assert torch.equal(torch.get_rng_state(), before)
