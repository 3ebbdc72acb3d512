"""What a twin is run on: sound, images, text, or the user's own examples."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kernelgen
from kernelgen.core.errors import Refused, UsageError
from kernelgen.model import build_twin, resolve_model, watch, with_examples
from kernelgen.model.work import count_work
from kernelgen.plan.facts import Facts

thorough = pytest.mark.thorough


def classes_run(twin, **options):
    return {type(call.module).__name__ for call in watch(twin, **options)}


@pytest.mark.parametrize(
    ("model", "argument", "reached"),
    [
        ("whisper", "input_features", {"WhisperEncoderLayer", "WhisperDecoderLayer"}),
        ("Wav2Vec2ForCTC", "input_values", {"Wav2Vec2EncoderLayer"}),
        ("dac", "input_values", {"Snake1d", "DacDecoderBlock"}),
        ("qwen2_5_vl", "pixel_values", {"Qwen2_5_VLVisionBlock", "Qwen2_5_VLDecoderLayer"}),
        pytest.param("llava_next", "pixel_values", {"CLIPEncoderLayer"}, marks=thorough),
        pytest.param("gemma3", "pixel_values", {"SiglipEncoderLayer"}, marks=thorough),
        pytest.param("qwen2_audio", "input_features", {"Qwen2AudioEncoderLayer"}, marks=thorough),
        pytest.param("mimi", "input_values", {"MimiTransformerLayer"}, marks=thorough),
        pytest.param("glm4v_moe", "pixel_values", {"Glm4vMoeVisionBlock"}, marks=thorough),
        pytest.param("llama4", "pixel_values", {"Llama4VisionAttention"}, marks=thorough),
        pytest.param("clip", "pixel_values", {"CLIPTextEmbeddings"}, marks=thorough),
    ],
)
def test_every_part_runs(model, argument, reached):
    twin = build_twin(resolve_model(model))
    assert not twin.idle
    assert reached <= classes_run(twin)
    first, second = (twin.inputs(3, 2, seed)[argument] for seed in (0, 1))
    assert len(first) % 3 == 0 and not first.equal(second)
    assert twin.model.num_parameters() < 4_000_000


def test_a_model_with_weight_norm_has_a_skeleton():
    modules = Facts(resolve_model("wav2vec2")).modules
    assert "ParametrizedConv1d" in {type(module).__name__ for module in modules.values()}


def test_text_alone_has_the_length_asked_for_and_its_classes_come_first():
    facts = Facts(resolve_model("qwen2_5_vl"))
    assert {k: v.shape for k, v in facts.twin.inputs(2, 1, media=False).items()} == {
        "input_ids": (2, 1)
    }
    assert "Qwen2_5_VLVisionBlock" not in classes_run(facts.twin, media=False)
    order = [cls.__name__ for cls in facts.paths_by_class]
    assert order.index("Qwen2_5_VLTextModel") < order.index("Qwen2_5_VLVisionAttention")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("whisper", "WhisperForConditionalGeneration"),
        (" whisperforcausallm", "WhisperForCausalLM"),
        ("BertForMaskedLM", "BertForMaskedLM"),
    ],
)
def test_an_encoder_decoder_is_whole_unless_a_class_is_named(typed, name):
    source = resolve_model(typed)
    assert source.model_class.__name__ == name
    assert hasattr(transformers, source.auto_class)


@thorough
def test_a_tower_that_nothing_reaches_is_named(caplog):
    assert Facts(resolve_model("chameleon")).twin.idle == ("model.vqmodel",)
    assert "Nothing runs model.vqmodel" in caplog.text


@thorough
def test_the_work_of_an_encoder_is_counted_at_its_true_length():
    work = count_work(resolve_model("whisper"))
    assert work["model.encoder.layers.0.fc1", None].arithmetic == 2 * 1500 * 384 * 1536


@pytest.fixture
def series(tmp_path):
    save_file({"past_values": torch.randn(2, 32, 1)}, tmp_path / "series.safetensors")
    return tmp_path / "series.safetensors"


def test_a_twin_runs_the_examples(series):
    twin = build_twin(with_examples(resolve_model("patchtst"), series))
    assert twin.inputs(5, 9)["past_values"].equal(load_file(series)["past_values"])
    assert "PatchTSTEncoderLayer" in classes_run(twin)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no file"),
        (b"{}", "isn't a safetensors file"),
        ({}, "holds no tensor"),
        ({"past_value": torch.ones(1)}, "past_value, which PatchTSTModel doesn't take"),
        ({"past_values": torch.tensor([torch.nan])}, "isn't finite"),
        ({"past_values": torch.ones(2**22 + 1)}, "may have 16"),
    ],
)
def test_bad_examples_are_refused(content, message, tmp_path):
    file = tmp_path / "inputs.safetensors"
    if isinstance(content, dict):
        save_file(content, file)
    elif content:
        file.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        with_examples(resolve_model("patchtst"), file)


@thorough
def test_examples_that_the_model_rejects_are_refused_with_its_reason(series):
    save_file({"past_values": torch.randn(2, 31, 1)}, series)
    with pytest.raises(Refused, match=r"on the example inputs.*sequence length \(31\)"):
        build_twin(with_examples(resolve_model("patchtst"), series))


@thorough
def test_a_project_keeps_its_examples_for_check(series, tmp_path):
    transformers.PatchTSTConfig(norm_type="layernorm").save_pretrained(tmp_path / "model")
    where = {"model": tmp_path / "model", "out": tmp_path / "kernel"}
    root = kernelgen.new("layernorm", inputs=series, **where).root
    with pytest.raises(UsageError, match="exists already"):
        kernelgen.new("attention", inputs=series, **where)
    series.unlink()
    report = kernelgen.check(root, only=["forward", "logits", "train"])
    assert [result.status for result in report.checks] == ["passed"] * 3


@thorough
def test_each_half_of_a_model_gets_its_own_fusion(tmp_path):
    """Both have `mlp.gate_proj`, so each rule has to stay in its half."""
    kernelgen.fuse(["post_attention_layernorm", "mlp"], model="qwen2_5_vl", out=tmp_path)
    assert kernelgen.fuse(["norm2", "mlp"], out=tmp_path).layers == (
        "Qwen2_5_VLVisionBlockRMSNormMLP",
    )
    report = kernelgen.check(tmp_path, only=["kernel-ran", "logits", "reload", "save"])
    assert [result.status for result in report.checks] == ["passed"] * 4
