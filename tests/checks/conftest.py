import json

import pytest

import kernelgen

EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 256,
    "moe_intermediate_size": 96,
    "num_experts": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
WIDE_HEADS = {
    "model_type": "llama",
    "hidden_size": 192,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.fixture(scope="session")
def gated_norm_project(tmp_path_factory):
    """A derived kernel for a norm with two inputs. It is 128 wide, and 8 wide in the twin."""
    out = tmp_path_factory.mktemp("new") / "gated"
    return kernelgen.new(
        "gated", replaces="Qwen3NextRMSNormGated", model="qwen3_next", out=out
    ).root


@pytest.fixture(scope="session")
def attention_project(tmp_path_factory):
    return kernelgen.new("attention", out=tmp_path_factory.mktemp("new") / "attention").root


@pytest.fixture(scope="session")
def decoder_layer_project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    (folder / "llama.json").write_text(json.dumps(WIDE_HEADS))
    return kernelgen.new("decoder-layer", model=folder / "llama.json", out=folder / "layer").root


@pytest.fixture(scope="session")
def mixture_project(tmp_path_factory):
    return kernelgen.new("moe-experts", model="mixtral", out=tmp_path_factory.mktemp("new")).root


@pytest.fixture(scope="session")
def loss_project(tmp_path_factory):
    return kernelgen.new("fused-loss", out=tmp_path_factory.mktemp("new")).root


@pytest.fixture(scope="session")
def experts_project(tmp_path_factory):
    """A scaffold for a layer with an integer input. It has 72 experts, and 4 in the twin."""
    folder = tmp_path_factory.mktemp("new")
    (folder / "moe.json").write_text(json.dumps(EXPERTS))
    where = {"model": folder / "moe.json", "out": folder / "mine"}
    return kernelgen.new("mine", replaces="Qwen3MoeExperts", **where).root
