"""Unlike models and unlike modules, each held to `check`'s model group."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, CohereConfig, ViTConfig

import kernelgen
from kernelgen.core.project import open_project
from kernelgen.model import build_twin, resolve_model

pytestmark = pytest.mark.thorough

FAST = ["weights", "kernel-ran", "logits", "decode", "train", "reload", "save"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def assert_passes(root):
    report = kernelgen.check(root, only=FAST)
    assert not report.with_status("failed")
    assert {"logits", "save"} <= {result.name for result in report.with_status("passed")}


@pytest.mark.parametrize(
    ("model", "norm", "pair"),
    [
        ("gemma2", "rmsnorm", ["pre_feedforward_layernorm", "mlp"]),
        ("phi3", "rmsnorm", ["post_attention_layernorm", "mlp"]),
        slow("glm4", "rmsnorm", ["post_attention_layernorm", "mlp"]),
        ("gpt2", "layernorm", ["ln_2", "mlp"]),
        ("olmo", "layernorm", ["post_attention_layernorm", "mlp"]),
        ("bloom", "layernorm", ["post_attention_layernorm", "mlp"]),
        ("internlm3", "rmsnorm", ["post_attention_layernorm", "mlp"]),
        slow("nemotron", "layernorm", ["post_attention_layernorm", "mlp"]),
        ("gpt_neox", "layernorm", None),
        ("cohere", "layernorm", None),
        ("qwen3_moe", "rmsnorm", None),
        ("mamba", "rmsnorm", None),
        ("gemma3", "rmsnorm", None),
        ("bert", "layernorm", None),
        slow("vit", "layernorm", ["layernorm_after", "mlp"]),
    ],
)
def test_the_norm_and_the_fusion(model, norm, pair, tmp_path):
    kernelgen.new(norm, model=model, out=tmp_path)
    if pair:
        kernelgen.fuse(pair, out=tmp_path)
        assert open_project(tmp_path).kernels[1].recipe == "norm-mlp"
    assert_passes(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"replaces": "Attention", "merge": ["q_proj,k_proj,v_proj=qkv"], "rename": ["o_proj=out"]},
        {"replaces": "RMSNorm", "rename": ["weight=gain"], "model": "gemma"},
        {"replaces": "RMSNorm", "stateless": True, "model": "gemma2"},
        {"replaces": "SiLUActivation"},
    ],
)
def test_a_module_with_no_recipe(options, tmp_path):
    assert_passes(kernelgen.new("my-op", out=tmp_path, **options).root)


def test_a_fusion_follows_the_rules_of_an_inner_model(tmp_path):
    """ViT's checkpoints have old names, which the model inside the classifier converts."""
    ViTConfig(architectures=["ViTForImageClassification"]).save_pretrained(tmp_path / "model")
    where = {"model": tmp_path / "model", "out": tmp_path / "kernel"}
    root = kernelgen.fuse(["layernorm_after", "mlp"], **where).root
    assert open_project(root).kernels[0].recipe == "norm-mlp"
    assert_passes(root)


def test_a_norm_with_a_row_for_each_head(tmp_path):
    CohereConfig(use_qk_norm=True).save_pretrained(tmp_path / "model")
    written = kernelgen.new("layernorm", model=tmp_path / "model", out=tmp_path / "kernel")
    assert (
        "Layout" in (written.root / "torch-ext/layernorm/layers.py").read_text().split('"""', 2)[2]
    )
    assert_passes(written.root)


def test_a_norm_an_mlp_and_a_norm_get_both_kernels(cli, tmp_path):
    chain = ["pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"]
    cli("fuse", *chain, "--model", "gemma2", "--out", ".")
    project = open_project(tmp_path)
    layers = (project.sources / "layers.py").read_text()
    assert "hidden = norm_project(" in layers
    assert "return rms_norm(" in layers
    report = kernelgen.check(tmp_path, only=["logits", "train", "save"])
    assert [result.status for result in report.checks] == ["passed"] * 3

    build_twin(resolve_model("gemma2")).model.save_pretrained(tmp_path / "twin")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "twin")
    model = kernelgen.from_pretrained(tmp_path / "twin", kernel=tmp_path)
    for each in (stock, model):  # a hook on the last norm is heeded
        last = next(m for p, m in each.named_modules() if p.endswith(chain[-1]))
        last.register_forward_hook(lambda module, args, output: 2 * output)
    tokens = torch.arange(6)[None]
    torch.testing.assert_close(model(tokens).logits, stock(tokens).logits)


def test_a_package_for_another_model_is_refused_at_load(rmsnorm_project, tmp_path):
    build_twin(resolve_model("gemma")).model.save_pretrained(tmp_path)
    with pytest.raises(kernelgen.UsageError, match="don't fit"):
        kernelgen.from_pretrained(tmp_path, rmsnorm_project)
