import json
import shlex

import pytest
import torch
from transformers import Gemma3TextConfig

import kernelgen
from kernelgen.project import open_project


def test_scan_gives_commands_that_work_and_reasons_for_the_rest(cli):
    findings = {
        f["target"]: f for f in json.loads(cli("scan", "cohere", "--json").stdout)["findings"]
    }
    assert findings["CohereLayerNorm"]["recipe"] == "layernorm"
    assert "also uses" in findings["input_layernorm + mlp"]["reason"]
    assert "no variant" in findings["CohereAttention"]["reason"]  # it rotates neighbours
    # In each of 40 layers, three projections, an activation and a product become two launches.
    assert findings["CohereMLP"]["launches_saved"] == 40 * 3
    for target in ("CohereMLP", "CohereRotaryEmbedding"):
        cli(*shlex.split(findings[target]["command"])[1:])


@pytest.mark.gpu
def test_scan_measures_shares_on_a_gpu():
    mlp = next(f for f in kernelgen.scan("gpt2").findings if f.recipe == "norm-mlp")
    assert 0 < mlp.decode_share < 1 and 0 < mlp.prefill_share < 1


def test_optimize_delivers_a_checked_package(cli, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    Gemma3TextConfig(**sizes, **heads).save_pretrained("gemma3_text")
    printed = cli("optimize", "./gemma3_text").stdout
    project = open_project(tmp_path / "gemma3-text-kernels")
    assert {kernel.recipe for kernel in project.kernels} == {"norm-mlp", "attention", "rmsnorm"}
    assert "kernelgen push OWNER/REPO gemma3-text-kernels" in printed
    assert "KernelConfig(" in printed
    assert ("nothing was timed" in printed) != torch.cuda.is_available()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "recipes"),
    [
        *(
            (model, "norm-mlp attention rmsnorm")
            for model in ("llama", "mistral", "qwen2", "qwen3")
        ),
        *((model, "norm-mlp attention rmsnorm") for model in ("gemma2", "gemma3_text", "phi3")),
        ("gemma3", "norm-mlp rope rmsnorm"),  # its vision tower has q, k and v of the same names
        ("olmo2", "gated-mlp attention rmsnorm"),
        ("qwen3_moe", "attention rmsnorm"),
        ("gpt2", "norm-mlp layernorm"),
    ],
)
def test_optimize_on_the_common_architectures(model, recipes, tmp_path):
    result = kernelgen.optimize(model, out=tmp_path)
    assert not result.report.with_status("failed")
    assert {kernel.recipe for kernel in open_project(tmp_path).kernels} == set(recipes.split())
