import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kernelgen
from kernelgen.core.project import open_project
from kernelgen.workflows.optimize import _project_name


def test_scan_gives_commands_that_work_and_reasons_for_the_rest(cli):
    findings = {
        f["target"]: f for f in json.loads(cli("scan", "cohere", "--json").stdout)["findings"]
    }
    assert findings["CohereLayerNorm"]["recipe"] == "layernorm"
    assert "also uses" in findings["input_layernorm + mlp"]["reason"]
    assert findings["CohereAttention"]["recipe"] == "attention"  # it rotates neighbours
    # In each of 40 layers, three projections, an activation and a product become two launches.
    assert findings["CohereMLP"]["launches_saved"] == 40 * 3
    for target in ("CohereMLP", "CohereRotaryEmbedding"):
        cli(*shlex.split(findings[target]["command"])[1:])


@pytest.mark.gpu
def test_scan_measures_shares_on_a_gpu():
    mlp = next(f for f in kernelgen.scan("gpt2").findings if f.recipe == "norm-mlp")
    assert 0 < mlp.decode_share < 1 and 0 < mlp.prefill_share < 1


@pytest.mark.parametrize("page", ["", "/tree/main", "/resolve/main/config.json", "?library=peft"])
def test_the_project_is_named_after_the_model_on_any_of_its_pages(page):
    assert _project_name(f" https://huggingface.co/Qwen/Qwen3-0.6B{page}") == "qwen3-0-6b-kernels"


def test_optimize_delivers_a_checked_package(cli, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    AutoModelForCausalLM.from_config(config).save_pretrained("tiny_llama")
    printed = cli("optimize", "./tiny_llama").stdout
    project = open_project(tmp_path / "tiny-llama-kernels")
    assert {kernel.recipe for kernel in project.kernels} == {"decoder-layer", "rmsnorm"}
    assert "kernelgen push OWNER/REPO tiny-llama-kernels" in printed
    assert "With the real weights, as stock: logits." in printed
    assert len(printed.splitlines()) <= 24 and "cases at width" not in printed
    assert ("Not timed" in printed) != torch.cuda.is_available()


@pytest.mark.thorough
def test_optimize_shows_the_snippet_when_verbose(cli):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 1}
    LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1).save_pretrained("tiny")
    assert "KernelConfig(" in cli("optimize", "./tiny", "--verbose").stdout


@pytest.mark.thorough
def test_the_readmes_first_command_passes(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    model = re.search(r"&& kernelgen optimize (\S+)", readme)[1]
    command = [sys.executable, "-m", "kernelgen", "optimize", model]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Proved" in done.stdout, done.stdout + done.stderr


BESIDE_THE_LAYER = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "phi3"], "rmsnorm"),
    **dict.fromkeys(["gemma2", "gemma3_text", "olmo2"], "rmsnorm"),
    "gemma3": "rmsnorm layernorm",  # its vision tower has LayerNorms
    "qwen3_moe": "moe-experts rmsnorm",
    "gpt2": "layernorm",
}


@pytest.mark.slow
@pytest.mark.parametrize("model", BESIDE_THE_LAYER)
def test_optimize_on_the_common_architectures(model, tmp_path):
    result = kernelgen.optimize(model, out=tmp_path)
    assert not result.report.with_status("failed")
    recipes = {kernel.recipe for kernel in open_project(tmp_path).kernels}
    assert recipes - {"derived"} == {"decoder-layer", *BESIDE_THE_LAYER[model].split()}
