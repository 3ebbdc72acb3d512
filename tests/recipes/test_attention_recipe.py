"""The attention recipe on models that aren't Llama. `new` proves each before it writes it."""

import pytest
import torch
from accuracy import DEVICE
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

import kernelgen
from kernelgen.model import resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.plan.spec import Request
from kernelgen.recipes.catalog import find_recipe, plan
from kernelgen.templates.package.decoder.sinks import attend_with_sinks

thorough = pytest.mark.thorough
STEPS = {
    "gpt_oss": ["qkv_proj", "split_heads(qkv, cos, sin, self.head_counts, angles='pairs')"],
    "glm4": ["qkv_proj", "pairs='adjacent', angles='first-half'"],
    "qwen3_next": ["value_states, gate = split_heads(", "offset=1.0, gated=True"],
    "deepseek_v3": ["self.q_a_layernorm.weight", "self.kv_a_layernorm.weight", "pairs='unzipped'"],
    "llama4_text": ["qkv_proj", "view_as_real", "pairs='adjacent', angles='pairs'"],
}


def first_plan(recipe, model, **request):
    return next(plan(find_recipe(recipe), Facts(resolve_model(model)), Request(**request)))


@pytest.mark.parametrize("model", STEPS)
def test_the_steps_that_are_fused(model):
    source = first_plan("attention", model).context["forward"].source
    assert [step for step in STEPS[model] if step not in source] == []


@thorough
@pytest.mark.parametrize("model", ["qwen3_next", "deepseek_v3", "llama4_text"])
def test_the_first_plan_is_proved(model, tmp_path):
    kernelgen.new("attention", model=model, out=tmp_path)
    layers = (tmp_path / "torch-ext/attention/layers.py").read_text()
    assert STEPS[model][0].replace(" ", "") in "".join(layers.split())


def test_weights_that_a_tower_shares_names_with_stay_apart():
    spec = first_plan("attention", "llama4")
    assert not spec.rules and "rope(" in spec.context["forward"].source


def test_attention_with_no_rotary_step_is_left_to_the_layer():
    with pytest.raises(kernelgen.UsageError, match="no rotary step"):
        first_plan("attention", "bert", replaces="BertSelfAttention")
    methods = first_plan("decoder-layer", "bert").context["methods"]
    assert any("[module.query, module.key, module.value]" in method.source for method in methods)


def test_the_layer_takes_sinks():
    methods = first_plan("decoder-layer", "gpt_oss").context["methods"]
    assert any("attend_with_sinks(modeling_gpt_oss.eager_" in method.source for method in methods)


@pytest.mark.parametrize(("length", "masked"), [(5, False), (5, True), (2100, True)])
@torch.no_grad()
def test_one_token_attends_with_sinks_as_gpt_oss_does(length, masked):
    torch.manual_seed(0)
    module = nn.Module()
    module.num_key_value_groups, module.sinks = 3, 3 * torch.randn(6, device=DEVICE)
    q = torch.randn(2, 6, 1, 40, device=DEVICE)
    k, v = torch.randn(2, 2, 2, length, 40, device=DEVICE)
    mask = torch.zeros(2, 1, 1, length, device=DEVICE)
    mask[0, ..., :1500] = torch.finfo(mask.dtype).min  # a whole row, or a whole span
    arguments = module, q, k, v, mask if masked else None
    options = {"scaling": 0.3, "s_aux": module.sinks}
    eager = eager_attention_forward
    found, weights = attend_with_sinks(eager, eager, *arguments, **options)
    assert weights is None  # the kernel ran
    torch.testing.assert_close(found, eager(*arguments, **options)[0], rtol=1e-4, atol=1e-5)
