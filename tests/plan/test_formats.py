import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

import kernelgen
from kernelgen.core.errors import UsageError
from kernelgen.plan.formats import FORMATS, Stored, parse_formats, stored_in

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}


def stored(settings):
    config = LlamaConfig()
    config.quantization_config = settings
    return stored_in(config)


def compressed(*weights, inputs=None, **rest):
    groups = {str(n): {"weights": w, "input_activations": inputs} for n, w in enumerate(weights)}
    method = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return method | {"config_groups": groups} | rest


@pytest.mark.parametrize(
    ("settings", "formats"),
    [
        (None, ()),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, ("nf4",)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, ("fp8",)),
        ({"quant_method": "fp8", "weight_block_size": None}, ("fp8",)),
        (compressed(INT4 | {"actorder": "weight"}), ("w4a16",)),
        (compressed(FP8, inputs=FP8), ("fp8",)),
        (compressed(FP8, INT4), ("w4a16", "fp8")),
    ],
)
def test_a_config_selects_its_formats(settings, formats):
    assert stored(settings) == Stored(formats)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "narrower than 32"),
        (compressed(INT4 | {"actorder": "group"}), "reordered groups"),
        (compressed(INT4, INT4 | {"symmetric": False}), "zero points"),
        (compressed(INT4, inputs=FP8), "quantised activations"),
        (compressed(FP8 | {"num_bits": 4}), "float4 weights"),
        (compressed(INT4 | {"group_size": 16}), "multiple of 32"),
        (compressed(FP8, kv_cache_scheme=FP8), "a quantised cache"),
        (compressed(INT4, quantization_status="frozen"), "no packed weights"),
    ],
)
def test_any_other_is_named(settings, words):
    found = stored(settings)
    assert not found.formats and words in found.note and "run their own code" in found.note


KEYS = st.sampled_from([*INT4, "weights", "actorder", "block_structure", "symmetric"])
VALUES = st.recursive(
    st.none() | st.integers(-1, 128) | st.sampled_from(["int", "float", "group"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(VALUES, VALUES)
def test_any_settings_give_formats_or_a_reason(weights, groups):
    fp8 = {"quant_method": "fp8", "weight_block_size": weights}
    for settings in (compressed(weights), compressed(config_groups=groups), fp8):
        found = stored(settings)
        assert bool(found.formats) != bool(found.unread) and {*found.formats} <= {*FORMATS}


@pytest.mark.parametrize(
    "typed", [[" FP8 ", "nf4"], ["fp4,fp8"], "NF4, fp8", ["fp8", "nf4", "FP4"]]
)
def test_formats_as_people_type_them(typed):
    assert parse_formats(typed) == ("nf4", "fp8")


def test_a_wrong_format_or_recipe_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UsageError, match="no quantised format 'nf8'"):
        kernelgen.optimize("qwen3", out=tmp_path / "a", quantized=["nf8"])
    with pytest.raises(UsageError, match="Only a whole layer"):
        kernelgen.new("rmsnorm", out=tmp_path / "a", quantized=["nf4"])
    assert not [*tmp_path.iterdir()]
