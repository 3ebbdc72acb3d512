import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kernelgen.core.errors import Refused
from kernelgen.model import build_skeleton, build_twin, main_output, resolve_model, watch
from kernelgen.model import twin as twin_module

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
UNLIKE_TYPES = [
    *("llama", "gpt2", "gemma2", "phi3", "gptj", "bloom"),  # dense
    *("mixtral", "deepseek_v3", "jamba", "mamba2", "bamba", "gemma4_text"),  # mixed or coupled
    *("ministral", "dots1"),  # with a default config that needs completing
    *("bert", "vit", "t5", "gemma3", "qwen2_vl", "llava", "mistral3"),
]


@pytest.fixture(scope="module")
def default():
    return resolve_model(None)


@torch.no_grad()
def output(twin, model=None):
    return main_output((model or twin.model)(**twin.inputs()))


@pytest.mark.parametrize("model_type", UNLIKE_TYPES)
def test_a_twin_is_small_runs_and_loads_back(model_type, tmp_path):
    source = resolve_model(model_type)
    twin = build_twin(source)
    assert type(twin.model) is source.model_class
    assert not twin.model.training
    assert twin.model.num_parameters() < 3_000_000
    for parameter in twin.model.parameters():
        assert (parameter.dtype, parameter.device.type) == (torch.float32, "cpu")
        assert parameter.numel() == 1 or parameter.std() > 0
    assert 0.05 < output(twin).std() < 5

    twin.model.save_pretrained(tmp_path)
    loaded, report = getattr(transformers, source.auto_class).from_pretrained(
        tmp_path, use_kernels=False, output_loading_info=True
    )
    assert type(loaded) is source.model_class
    assert not any(report.values())
    torch.testing.assert_close(output(twin, loaded), output(twin), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_nineteen_causal_types_in_twenty_have_a_twin():
    refused = {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            build_twin(resolve_model(model_type))
        except Refused as refusal:
            refused[model_type] = refusal.message
    print(len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), "types, and these refused:", refused)
    assert len(refused) <= 0.05 * len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


@settings(max_examples=12)
@given(
    model_type=st.sampled_from(["llama", "qwen2", "gemma"]),
    key_heads=st.sampled_from([1, 2, 3, 8]),
    group=st.sampled_from([1, 2, 7]),
    head=st.sampled_from([8, 64, 80]),
    ratio=st.sampled_from([1, 4]),
)
def test_sizes_differ_and_grouped_heads_stay_grouped(
    tmp_path_factory, model_type, key_heads, group, head, ratio
):
    hidden = key_heads * group * head
    folder = tmp_path_factory.mktemp("sizes")
    transformers.CONFIG_MAPPING[model_type](
        hidden_size=hidden,
        intermediate_size=ratio * hidden,
        num_attention_heads=key_heads * group,
        num_key_value_heads=key_heads,
        num_hidden_layers=3,
    ).save_pretrained(folder)
    twin = build_twin(resolve_model(folder))
    config, attention = twin.config, twin.model.model.layers[0].self_attn
    assert len({config.hidden_size, config.intermediate_size, attention.head_dim}) == 3
    assert (config.num_key_value_heads < config.num_attention_heads) == (group > 1)
    assert config.num_hidden_layers == 2


def test_behaviour_is_kept_and_quantisation_is_not(model_from):
    kept = {
        "rms_norm_eps": 3e-4,
        "hidden_act": "relu2",
        "mlp_bias": True,
        "attention_dropout": 0.25,
        "residual_multiplier": 0.22,
    }
    source = model_from("granite", quantization_config={"quant_method": "awq"}, **kept)
    before = source.config.to_dict()
    config = build_twin(source).config
    assert {key: getattr(config, key) for key in kept} == kept
    assert not hasattr(config, "quantization_config")
    assert source.config.to_dict() == before
    assert source.config.quantization_config == {"quant_method": "awq"}


@pytest.mark.parametrize(
    ("model_type", "fields", "sparse"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 3}, [False, True]),
        ("qwen3_moe", {}, [True, True]),
        ("qwen3_moe", {"mlp_only_layers": [23]}, [True, False]),
        ("qwen3_moe", {"decoder_sparse_step": 3}, [False, False, True]),
    ],
)
def test_dense_and_expert_layers_both_show(model_from, model_type, fields, sparse):
    layers = build_twin(model_from(model_type, **fields)).model.model.layers
    assert [hasattr(layer.mlp, "experts") for layer in layers] == sparse


def test_a_kind_of_attention_that_comes_late_shows(model_from):
    source = model_from("qwen3", use_sliding_window=True, max_window_layers=30)
    assert build_twin(source).config.layer_types == ["full_attention", "sliding_attention"]


def test_cross_attention_is_as_wide_as_the_tower_that_it_reads(model_from):
    encoder = {"model_type": "vit", "hidden_size": 768}
    decoder = {"model_type": "trocr", "d_model": 1024, "cross_attention_hidden_size": 768}
    config = build_twin(
        model_from("vision-encoder-decoder", encoder=encoder, decoder=decoder)
    ).config
    assert config.decoder.cross_attention_hidden_size == config.encoder.hidden_size < 768


def test_a_table_of_rotary_factors_keeps_the_true_head_size(model_from):
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    source = model_from("phi3", max_position_embeddings=131072, rope_scaling=rope)
    assert build_twin(source).model.model.layers[0].self_attn.head_dim == 96


def test_each_part_of_a_head_stays_aligned_for_cudnn(model_from):
    twin = build_twin(model_from("dots3_note_text")).model
    blocks = [layer.self_attn for layer in twin.model.layers]
    parts = {(b.qk_nope_head_dim, b.qk_rope_head_dim, b.v_head_dim) for b in blocks}
    assert parts == {(16, 8, 16), (24, 8, 16)}


def test_a_swapped_or_misread_weight_moves_the_logits(default):
    twin = build_twin(default)
    right = output(twin)
    layer = twin.model.model.layers[1]
    gains = layer.post_attention_layernorm.weight
    assert gains.min() > 0.39
    assert (gains - 1).abs().min() > 0.29

    layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    assert (output(twin) - right).abs().max() > 0.3
    layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    gains.data.fill_(1)
    assert (output(twin) - right).abs().max() > 0.3


def test_the_seed_alone_decides_and_no_generator_is_disturbed(default):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first = build_twin(default)
    assert states() == before
    torch.rand(1)
    assert torch.equal(output(build_twin(default)), output(first))
    assert not torch.equal(output(build_twin(default, seed=1)), output(first))


def test_inputs_have_the_shape_asked_for_and_no_special_token(model_from):
    twin = build_twin(model_from("llama", pad_token_id=5, eos_token_id=[2, 31999]))
    ids = twin.inputs(batch=30, tokens=100)["input_ids"]
    assert ids.shape == (30, 100)
    assert twin.config.eos_token_id == [2, twin.config.vocab_size - 1]
    assert not {1, 2, 5, twin.config.vocab_size - 1} & set(ids.flatten().tolist())
    assert not torch.equal(ids, twin.inputs(batch=30, tokens=100, seed=1)["input_ids"])


@pytest.mark.parametrize(
    ("model_type", "fields", "hidden", "weight", "shape"),
    [
        ("llama", LLAMA_70B, 8192, "model.layers.0.mlp.up_proj.weight", (200, 8192)),
        ("qwen2", {}, 4096, "model.layers.0.mlp.up_proj.weight", (200, 4096)),
        ("gpt2", {}, 768, "transformer.h.0.mlp.c_fc.weight", (768, 200)),
        ("qwen3_moe", {}, 2048, "model.layers.0.mlp.experts.down_proj", (4, 2048, 200)),
        ("llava", {}, 4096, "model.language_model.layers.0.mlp.up_proj.weight", (200, 4096)),
    ],
)
def test_the_widths_asked_for(model_from, model_type, fields, hidden, weight, shape):
    source = model_from(model_type, **fields)
    model = build_twin(source, hidden_size=hidden, intermediate_size=200).model
    assert model.get_parameter(weight).shape == shape
    assert model.num_parameters() < 40_000_000


def test_a_width_that_the_config_cannot_give_is_refused():
    with pytest.raises(Refused, match="can't make an MLP 200 wide"):
        build_twin(resolve_model("bloom"), intermediate_size=200)


def test_a_large_twin_is_refused_before_it_is_allocated(default, monkeypatch):
    monkeypatch.setattr(twin_module, "MOST_NUMBERS", 1000)
    monkeypatch.setattr(twin_module, "STRATEGIES", twin_module.STRATEGIES[:1])
    monkeypatch.setattr(twin_module, "_instantiate", lambda *_: pytest.fail("allocated"))
    with pytest.raises(Refused, match="would still hold"):
        build_twin(default)


def test_a_model_that_cannot_be_built_or_fed_is_refused_with_the_reason(model_from):
    with pytest.raises(Refused, match=r"can't build LlamaForCausalLM.*no-such-activation"):
        build_twin(model_from("llama", hidden_act="no-such-activation"))
    with pytest.raises(Refused, match=r"small PatchTSTModel that runs.*past_values"):
        build_twin(resolve_model("patchtst"))


def test_watching_tells_which_module_feeds_which():
    twin = build_twin(resolve_model("gemma2"))
    calls = watch(twin)
    order = [call.path for call in calls]
    assert order[:3] == ["", "model", "model.embed_tokens"]
    assert order.index("model.layers.0.mlp") < order.index("model.layers.0.mlp.up_proj")
    by_path = {call.path.removeprefix("model.layers.1."): call for call in calls}
    assert by_path["mlp"].args[0] is by_path["pre_feedforward_layernorm"].output
    assert by_path["self_attn"].kwargs["hidden_states"] is by_path["input_layernorm"].output
    assert torch.equal(main_output(calls[0].output), output(twin))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in twin.model.modules())


def test_a_skeleton_is_true_to_size_and_knows_how_each_module_was_made(model_from):
    linear_init = torch.nn.Linear.__init__
    skeleton = build_skeleton(model_from("llama", **LLAMA_70B))
    assert skeleton.model.num_parameters() == 70_553_706_496
    assert all(parameter.is_meta for parameter in skeleton.model.parameters())
    made = skeleton.init_arguments
    assert set(made) == set(dict(skeleton.model.named_modules()))
    norm = made["model.layers.79.input_layernorm"]
    assert norm.arguments == {"hidden_size": 8192, "eps": 1e-6}
    assert made["model.layers.3.mlp"].arguments == {"config": skeleton.model.config}
    assert "device" not in made["lm_head"].arguments
    assert torch.nn.Linear.__init__ is linear_init


def test_the_outermost_init_is_the_one_recorded():
    made = build_skeleton(resolve_model("gemma2")).init_arguments["model.embed_tokens"]
    assert made.arguments["embed_scale"] == 48
