import json

import pytest

from kernelgen import UsageError
from kernelgen.model import build_skeleton, config_limits, resolve_model
from kernelgen.model.config_limits import MAX_BYTES, require_within_limits


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("llama", {"num_hidden_layers": 10**6}, r"1,000,000 layers \(num_hidden_layers\)"),
        ("llama", {"num_hidden_layers": 1025}, "the limit is 1,024"),
        ("llama", {"num_labels": 1e9}, "labels"),
        ("gpt2", {"n_layer": 10**6}, "n_layer"),
        ("t5", {"num_decoder_layers": 10**6}, "num_decoder_layers"),
        ("albert", {"num_hidden_groups": 10**6}, "num_hidden_groups"),
        ("swin", {"depths": [2, 10**6]}, "depths"),
        ("swin", {"depths": [1000] * 500}, "500,000 layers"),
        ("gpt_neo", {"attention_types": [[["global"], 10**9]]}, "attention_types"),
        ("switch_transformers", {"num_experts": 10**6}, "experts"),
        ("llava", {"vision_config": {"num_hidden_layers": 10**6}}, "num_hidden_layers"),
        ("nemotron_h", {"hybrid_override_pattern": "M" * 10**5}, "hybrid_override_pattern"),
        ("qwen3", {"layer_types": ["full_attention"] * 2000}, "2,000 layers"),
    ],
)
def test_too_many_of_anything_is_refused_by_name(model_from, model_type, fields, message):
    with pytest.raises(UsageError, match=message):
        model_from(model_type, **fields)


def test_counts_that_multiply_are_refused_as_the_model_is_built(model_from, monkeypatch):
    monkeypatch.setattr(config_limits, "MAX_MODULES", 2000)
    with pytest.raises(UsageError, match="over 2,000 modules"):
        build_skeleton(model_from("switch_transformers", num_experts=2**15))
    assert build_skeleton(model_from("llama", num_hidden_layers=2)).model


@pytest.mark.parametrize("levels", [40, 900, 100_000])
@pytest.mark.parametrize(("opens", "closes"), [("[", "]"), ('{"a":', "}")])
def test_deep_nesting(tmp_path, levels, opens, closes):
    path = tmp_path / "deep.json"
    path.write_text(f'{{"model_type": "llama", "a": {opens * levels}1{closes * levels}}}')
    with pytest.raises(UsageError, match="nested more than 32 levels"):
        resolve_model(path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MAX_BYTES + 2**20)
    with pytest.raises(UsageError, match="has 33 MiB, and a config may have 32"):
        resolve_model(tmp_path)


def test_a_number_too_long_to_parse(tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "llama", "a": {"9" * 5000}}}')
    with pytest.raises(UsageError, match="isn't valid JSON"):
        resolve_model(tmp_path)


def test_the_largest_real_sizes_pass(model_from):
    labels = {f"{number}_layers": number for number in range(21_843)}
    fields = {"label2id": labels, "vocab_size_per_layer": 262_144, "num_experts": 2048}
    assert model_from("llama", num_hidden_layers=126, **fields).config.num_hidden_layers == 126


@pytest.mark.slow
def test_every_default_config_is_within_the_limits():
    from transformers import CONFIG_MAPPING

    tried = 0
    for model_type in CONFIG_MAPPING:
        try:
            text = CONFIG_MAPPING[model_type]().to_json_string(use_diff=False)
        except Exception:  # it has no default
            continue
        require_within_limits(model_type, json.loads(text))
        tried += 1
    assert tried > 400
