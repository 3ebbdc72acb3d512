"""Which of a model's true sizes a layer is tried at, and what is said of the others."""

import json

import pytest
from faults import LAYERS, edited

import kernelgen
from kernelgen.core.errors import Refused
from kernelgen.model import build_twin, resolve_model
from kernelgen.model.twin import twin_with_true_sizes
from kernelgen.model.width import Asked

HEADS = ("head size", "head count")


def model_file(folder, model_type, **fields):
    (folder / "model.json").write_text(json.dumps({"model_type": model_type, **fields}))
    return folder / "model.json"


def keeping(model, *dimensions):
    source = resolve_model(model)
    asked, limits = Asked(true=frozenset(dimensions)), {"most_numbers": 20_000_000, "wanted": bool}
    return twin_with_true_sizes(source, build_twin(source), asked, **limits)


def sizes_of(project):
    (result,) = kernelgen.check(project, only=["sizes"]).checks
    return result


def test_true_heads_fit_in_a_narrow_twin_though_the_config_gives_no_head_size(tmp_path):
    model = model_file(tmp_path, "qwen2", num_hidden_layers=2, num_key_value_heads=8)
    attention = keeping(model, *HEADS).model.model.layers[0].self_attn
    assert (attention.head_dim, attention.num_key_value_groups) == (128, 4)
    assert attention.q_proj.weight.shape == (4096, 64)


def test_heads_that_follow_from_the_hidden_size_are_true_or_refused(tmp_path):
    model = model_file(tmp_path, "gpt2", n_embd=4096, n_head=32, n_layer=2)
    assert keeping(model, "head size").model.transformer.h[0].attn.head_dim == 128
    with pytest.raises(Refused, match="million numbers"):
        keeping(model, *HEADS)
    assert keeping(model, "experts") is None


def test_the_state_of_a_mamba_can_be_true(tmp_path):
    model = model_file(tmp_path, "mamba2", num_hidden_layers=2, state_size=96)
    assert keeping(model, "inner sizes").model.backbone.layers[0].mixer.ssm_state_size == 96


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("project", "tried"),
    [
        ("gated_norm_project", "8, 128"),
        ("experts_project", "true experts"),
        ("decoder_layer_project", "after 1100 cached tokens"),
    ],
)
def test_a_right_layer_passes_at_its_true_sizes(request, project, tried):
    result = sizes_of(request.getfixturevalue(project))
    assert result.status == "passed" and tried in result.detail, result.detail


@pytest.mark.thorough
def test_a_size_that_cannot_be_tried_is_reported_as_not_proven(tmp_path):
    model = model_file(tmp_path, "gpt2", n_embd=4096, n_head=32, n_layer=2)
    project = kernelgen.new("mine", replaces="GPT2Attention", model=model, out=tmp_path / "p").root
    result = sizes_of(project)
    assert result.status == "skipped"
    assert "Mine is not proven at 4096 (embed_dim), 12288" in result.detail


@pytest.mark.thorough
def test_norms_that_are_alike_in_the_twin_are_each_tried_at_their_own_width(tmp_path):
    sizes = {"q_lora_rank": 192, "kv_lora_rank": 136, "num_hidden_layers": 2}
    model = model_file(tmp_path, "deepseek_v3", **sizes)
    project = kernelgen.new("rmsnorm", model=model, out=tmp_path / "right").root
    wrong = "@\n        hidden_states = hidden_states + (hidden_states.shape[-1] == 136)"
    edit = (LAYERS, "def forward(self, hidden_states: Tensor) -> Tensor:", wrong)
    result = sizes_of(edited(project, tmp_path / "wrong", [edit]))
    assert result.status == "failed" and "width 136" in result.detail, result.detail


@pytest.mark.thorough
def test_a_size_that_only_a_buffer_shows_is_tried(tmp_path):
    where = {"model": "llama", "out": tmp_path / "right"}
    project = kernelgen.new("mine", replaces="LlamaRotaryEmbedding", blank=True, **where).root
    edit = (LAYERS, "x, position_ids):", "@\n        assert len(self.inv_freq) <= 32")
    result = sizes_of(edited(project, tmp_path / "wrong", [edit]))
    assert result.status == "failed" and "AssertionError" in result.detail, result.detail
