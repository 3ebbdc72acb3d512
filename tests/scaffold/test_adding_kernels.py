import shutil
from pathlib import Path

import pytest

import kernelgen
from kernelgen.builder.store import read_tree
from kernelgen.card import read_uses
from kernelgen.project import open_project

FUSE = ["fuse", "post_attention_layernorm", "mlp"]


@pytest.fixture
def project(cli, rmsnorm_project, tmp_path, monkeypatch):
    root = shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm")
    monkeypatch.chdir(root / "tests")
    return open_project(root)


def test_a_kernel_joins_and_the_owners_edits_stay(cli, project):
    notes = {
        project.sources / "layers.py": "\n\nMINE   =   1  # as I like it\n",
        project.sources / "norm/kernel.py": "# tuned by me\n",
        project.card: "\n## Thanks\n\nTo my cat.\n",
        project.root / "kernelgen.toml": "# my note\n",
    }
    for path, note in notes.items():
        saved = "\ufeff" + (path.read_text() + note).replace("\n", "\r\n")
        path.write_bytes(saved.encode())
    cli(*FUSE)
    for path, note in notes.items():
        assert note.replace("\n", "\r\n").encode() in path.read_bytes()
    assert [kernel.recipe for kernel in open_project(project.root).kernels] == [
        "rmsnorm",
        "norm-mlp",
    ]
    # The norm's rule is the broadest, so it goes last.
    assert [use.layer for use in read_uses(project.card.read_text())] == [
        "RMSNormMLP",
        "CustomRMSNorm",
    ]
    assert kernelgen.check(project.root, only=["weights", "logits", "save"]).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["new", "rmsnorm"], "both replace"),
        (["new", "gated-mlp"], "both replace model.layers.0.mlp"),
        (["fuse", "input_layernorm", "self_attn"], "one fusion in a layer"),
        (["new", "attention", "--model", "llama"], "a project for Qwen/Qwen3-0.6B"),
        (["new", "attention", "--backend", "cuda"], "one back end"),
    ],
)
def test_a_conflict_is_refused_and_changes_nothing(cli, project, arguments, message):
    cli(*FUSE)
    before = read_tree(project.root)
    assert message in cli(*arguments, status=2).stderr
    assert read_tree(project.root) == before


def test_a_file_in_the_way_is_named(cli, project):
    Path("test_rms_norm_mlp.py").write_text("mine")
    assert "test_rms_norm_mlp.py" in cli(*FUSE, status=2).stderr
    assert len(open_project(project.root).kernels) == 1
