import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from transformers import LlamaConfig, Qwen3Config

import kernelgen
from kernelgen.core.card import read_uses
from kernelgen.core.files import read_tree
from kernelgen.core.project import open_project

FUSE = ["fuse", "RMSNorm:*.post_attention_layernorm", "MLP:*.mlp"]


def sources(root):
    return {name: data for name, data in read_tree(root).items() if not name.startswith("build/")}


def test_the_cards_show_the_standard_keys(rmsnorm_project, fusion_project):
    (norm,), (fusion,) = (
        read_uses((p / "CARD.md").read_text()) for p in (rmsnorm_project, fusion_project)
    )
    assert (norm.key, norm.layer) == ("RMSNorm", "CustomRMSNorm")
    assert fusion.layer == "RMSNormMLP"
    assert fusion.key == (
        ("RMSNorm", "model.layers.*.post_attention_layernorm"),
        ("MLP", "model.layers.*.mlp"),
    )


@pytest.mark.parametrize(
    "selectors",
    [
        [" qwen3rmsnorm : model.layers.*.post_attention_layernorm", "Qwen3MLP:mlp "],
        ["model.layers.0.mlp", "rms_norm:model.layers[0].post_attention_layernorm"],
    ],
)
def test_selectors_as_people_type_them_give_the_same_project(cli, fusion_project, selectors):
    result = cli("fuse", *selectors)
    assert sources(Path("rmsnorm-mlp")) == sources(fusion_project)
    assert ("Every layer is fused" in result.stderr) == ("0" in selectors[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "rmsnrom"], "Did you mean rmsnorm?"),
        (["new", "rmsnorm", "--model", "lama"], "llama"),
        (["new", "rmsnorm", "--backend", "cdua"], "Did you mean cuda?"),
        (["new", "rmsnorm", "--model", "gpt2"], "kernelgen new layernorm --model gpt2"),
        (["new", "my-op", "--replaces", "Qwen3MPL"], "Did you mean Qwen3MLP?"),
        (["new", "layernorm", "--replaces", "LayerNorm", "--model", "aria"], "never calls"),
        (["new", "copy", "--replaces", "MLP"], "such as my-copy"),
        ([*FUSE, "--name", "Torch", "--out", "elsewhere"], "the Python module torch"),
        (["new", "9 lives!", "--replaces", "MLP"], "can't name a kernel"),
        (["new", "my-op", "--replaces", "MLP", "--rename", "gate=g"], "Did you mean gate_proj?"),
        (["new", "my-op", "--replaces", "MLP", "--merge", "up_proj,down_proj=x"], "same input"),
        (["new", "attention", "--backend", "cuda"], "--backend triton"),
        (["fuse", "MLP:*.mlp"], "two or more"),
        (["fuse", FUSE[1], "MLP:*.mpl"], "Did you mean mlp?"),
        (["fuse", FUSE[1], "Attention:*.mlp"], "is a Qwen3MLP"),
        (["fuse", "*.q_norm", "*.mlp"], "children of one parent"),
        (["fuse", "q_proj", "k_proj"], "k_proj's input isn't q_proj's output"),
        ([*FUSE, "--model", "gemma2"], "'RMSNorm:*.pre_feedforward_layernorm' 'MLP:*.mlp'"),
        ([*FUSE, "--model", "olmo2"], "Can't fuse"),
        ([*FUSE, "--model", "deepseek_v3"], "mlp differs from layer to layer"),
        (["fuse", "ln_1", "mlp", "--model", "gptj"], "also uses what passes between them"),
    ],
)
def test_bad_input_names_the_fix_and_writes_nothing(cli, arguments, message):
    assert message in cli(*arguments, status=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("arguments", [["new", "layernorm"], ["fuse", "*.q_norm", "*.mlp"]])
def test_a_suggested_command_quotes_the_model(cli, arguments):
    folder = "./Jo's $model; v2"
    Qwen3Config().save_pretrained(folder)
    suggestion = cli(*arguments, "--model", folder, status=2).stderr.partition("kernelgen ")[2]
    assert shlex.split(suggestion)[-1] == folder


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_70b_model_takes_little_memory(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    LlamaConfig(**sizes, num_attention_heads=64, vocab_size=128256).save_pretrained(tmp_path)
    # `scan` offers every class to every recipe, and tries each kernel that fits.
    script = (
        "import kernelgen, pathlib, sys; kernelgen.scan(sys.argv[1]);"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    peak = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=environment)
    assert int(peak) < 1_500_000  # kB


def test_a_folder_in_the_way_is_left_alone(cli):
    Path("rmsnorm").mkdir()
    Path("rmsnorm/notes.txt").write_text("mine")
    assert "in the way" in cli("new", "rmsnorm", status=2).stderr
    assert read_tree(Path()) == {"rmsnorm/notes.txt": b"mine"}


def test_a_dry_run_lists_the_files_and_writes_none(cli):
    assert "create torch-ext/rmsnorm/layers.py" in cli("new", "rmsnorm", "--dry-run").stdout
    assert not list(Path().iterdir())


def test_a_quantised_checkpoint_keeps_its_projections_or_is_refused(cli):
    LlamaConfig(quantization_config={"quant_method": "gptq", "bits": 4}).save_pretrained("model")
    assert "stored quantised" in cli(*FUSE, "--model", "model", status=2).stderr
    cli("new", "gated-mlp", "--model", "model")
    assert "gate_up_proj" not in Path("gated-mlp/torch-ext/gated_mlp/layers.py").read_text()


def test_peoples_text_stays_text(cli):
    description = "Say \"hi\" {{ 7*7 }} {% raw %}\n---\n```python\nKernelConfig(1)\n```\n快速 '''"
    folder = Path("o\"d'd {{ 1+1 }} 模型")
    LlamaConfig().save_pretrained(folder)
    cli(
        "new",
        "rmsnorm",
        "--model",
        folder,
        "--description",
        description,
        "--author",
        'Ада "{{ x }}"',
    )
    project = open_project(Path("rmsnorm"))
    card = project.card.read_text()
    assert project.model == folder.name
    assert yaml.safe_load(card.split("---\n")[1])["license"] == "apache-2.0"
    assert [use.layer for use in read_uses(card)] == ["CustomRMSNorm"]
    assert 'By Ада "{{ x }}".' in card
    for page in (card, (project.root / "README.md").read_text()):
        assert description in page.replace("\\", "")


def test_a_teams_template_is_laid_over_ours(cli):
    tree = Path("team/{{cookiecutter.name}}")
    tree.mkdir(parents=True)
    Path("team/cookiecutter.json").write_text(
        json.dumps({"name": "", "tag": "{{ cookiecutter.name }}!"})
    )
    (tree / "OWNERS").write_text("{{ cookiecutter.tag }} {{ cookiecutter.author }}")
    (tree / "__pycache__").mkdir()
    (tree / "__pycache__" / "x.pyc").write_bytes(
        b"Text enough to be taken for a template" * 9 + b"\x89"
    )
    cli("new", "rmsnorm", "--template", "team", "--author", "{{ 1 }}")
    assert Path("rmsnorm/OWNERS").read_text() == "rmsnorm! {{ 1 }}"

    git = ["git", "-C", "team", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "t"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    Path("team").rename("team.git")
    from_url = [
        "new",
        "rmsnorm",
        "--out",
        "other",
        "--template",
        Path("team.git").resolve().as_uri(),
    ]
    assert "--trust-remote-code" in cli(*from_url, status=2).stderr
    cli(*from_url, "--trust-remote-code")
    assert Path("other/OWNERS").read_text() == "rmsnorm! "


@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_code_is_clean_with_a_long_name(tmp_path, backend):
    name = "an-op-with-a-name-that-is-long-enough-to-break-its-lines"
    root = kernelgen.new(name, replaces="MLP", backend=backend, out=tmp_path / "project").root
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command], cwd=root, check=True)


@pytest.mark.thorough
def test_every_recipe_writes_clean_code_and_tests_that_pass(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    kernelgen.new("rmsnorm", out=first)
    kernelgen.fuse(FUSE[1:], out=first)
    kernelgen.new("attention", out=first)
    kernelgen.new("my-op", replaces="RotaryEmbedding", out=first)
    kernelgen.new("gated-mlp", model="gemma2", out=second)
    kernelgen.new("rope", out=second)
    kernelgen.fuse(["input_layernorm", "self_attn"], out=second)
    without_kernelgen = (
        "import sys, pytest; sys.modules['kernelgen'] = None; sys.exit(pytest.main())"
    )
    for root in (first, second):
        for command in (
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-c", without_kernelgen],
        ):
            subprocess.run([sys.executable, *command], cwd=root, check=True)
