"""`optimize` on audio, encoder, image-text, hybrid and mixture-of-experts models."""

import json

import pytest
from todays_configs import write_config

import kernelgen
from kernelgen.checks.runner import check_here
from kernelgen.core.project import open_project
from kernelgen.loading.package import open_package
from kernelgen.model import build_twin, resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.workflows.candidates import candidates
from kernelgen.workflows.optimize import choose_kernels

# The attention classes that the layers' kernels have to take over.
FUSED = {
    "whisper": {"WhisperAttention"},
    "bert": {"BertSelfAttention"},
    "qwen2_5_vl": {"Qwen2_5_VLAttention", "Qwen2_5_VLVisionAttention"},
    "gpt_oss": {"GptOssAttention"},
    "deepseek_v3": {"DeepseekV3Attention"},
    "qwen3_5": {"Qwen3_5Attention", "Qwen3_5VisionAttention"},
    "llama4": {"Llama4TextAttention", "Llama4VisionAttention"},
}


@pytest.mark.thorough
@pytest.mark.parametrize("model", FUSED)
def test_the_chosen_kernels_take_the_attention_and_pass(model, tmp_path):
    options = ProjectOptions(write_config(model, tmp_path))
    empty = start_draft(find_destination(tmp_path / "kernels", "fused", options))
    draft, _ = choose_kernels(empty, train=False, timed=False)
    layers = [kernel for kernel in draft.kernels if kernel.recipe.name == "decoder-layer"]
    parts = [part for layer in layers for part in layer.context["found"].parts]
    assert {part.cls.__name__ for part in parts if part.kind == "attention"} == FUSED[model]
    # The towers of the Qwen models split their patches by lengths that only the data tells.
    assert all(layer.context["compiles"]() for layer in layers) != model.startswith("qwen")
    package = open_package(draft.write().root)
    results = check_here(package, draft.facts.source, only=["kernel-ran", "logits"])
    assert [result.status for result in results] == ["passed"] * 2


@pytest.mark.thorough
def test_a_router_that_extends_linear_is_no_projection_to_wrap(tmp_path):
    root = kernelgen.new("decoder-layer", model="llama4_text", out=tmp_path).root
    (result,) = check_here(open_package(root), resolve_model("llama4_text"), only=["wrapped"])
    assert result.status == "passed"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "layer"),
    [
        ("gemma3", "SiglipEncoderLayer"),  # its tower fails with a norm and a head composed
        ("swin", "SwinLayer"),  # one of its modules takes no input
    ],
)
def test_odd_modules_dont_stop_the_search(model, layer):
    found = candidates(Facts(resolve_model(model)))
    assert layer in {c.target for c in found if c.recipe and c.recipe.name == "decoder-layer"}


@pytest.mark.thorough
def test_each_half_keeps_its_own_eager_attention(tmp_path):
    """SigLIP's has no grouped heads, and `train` runs the eager functions."""
    kernelgen.new("decoder-layer", model="gemma3", out=tmp_path)
    root = kernelgen.new("decoder-layer", replaces="SiglipEncoderLayer", out=tmp_path).root
    (result,) = check_here(open_package(root), resolve_model("gemma3"), only=["train"])
    assert result.status == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("model", FUSED)
def test_optimize_passes_every_check(model, tmp_path):
    result = kernelgen.optimize(write_config(model, tmp_path), out=tmp_path / "kernels")
    assert not result.report.with_status("failed")
    assert result.ok
    assert {kernel.recipe for kernel in open_project(result.root).kernels} - {
        "rmsnorm",
        "layernorm",
    }


@pytest.mark.thorough
def test_a_norm_without_a_weight_can_be_called_outside_its_fused_layer(tmp_path):
    """Gemma 4's norm of the values has no `weight` at all, and a hook makes the layer call it."""
    empty = start_draft(find_destination(tmp_path, "gemma", ProjectOptions("gemma4_text")))
    root = choose_kernels(empty, train=False, timed=False)[0].write().root
    assert "rmsnorm" in {kernel.recipe for kernel in open_project(root).kernels}
    (result,) = check_here(open_package(root), empty.facts.source, only=["kernel-ran"])
    assert result.status == "passed"


@pytest.mark.thorough
def test_a_stock_model_that_cannot_train_on_text_alone_is_not_the_kernels_fault(tmp_path):
    root = kernelgen.new("rmsnorm", model="molmo2", out=tmp_path).root
    results = check_here(open_package(root), resolve_model("molmo2"), only=["kernel-ran", "train"])
    assert [result.status for result in results] == ["passed", "skipped"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [
        "recurrent_gemma",  # its layers keep their state in attributes
        "big_bird",  # a short input makes the model swap its layers' attention
    ],
)
def test_a_layer_that_changes_as_it_runs_is_compared_like_for_like(model, tmp_path):
    root = kernelgen.new("decoder-layer", model=model, out=tmp_path).root
    only = ["logits", "float16", "launches"]
    results = check_here(open_package(root), resolve_model(model), only=only)
    assert [result.status for result in results] == ["passed"] * 3


@pytest.mark.parametrize("global_key_heads", [2, 4, 12])
def test_key_heads_that_differ_between_layers_get_a_twin(global_key_heads, tmp_path):
    """Gemma 4's checkpoints have fewer in their global layers, which its default config hides."""
    text = {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": global_key_heads,
        "attention_k_eq_v": True,
    }
    (tmp_path / "gemma.json").write_text(json.dumps({"model_type": "gemma4_text", **text}))
    layers = build_twin(resolve_model(tmp_path / "gemma.json")).model.model.layers
    assert len({layer.self_attn.num_key_value_groups for layer in layers}) == 2
