import shutil
from pathlib import Path

import pytest
from fixtures import released_project

import kernelgen
from kernelgen.core.card import read_uses
from kernelgen.core.files import read_tree
from kernelgen.core.project import open_project
from kernelgen.plan.spec import Request
from kernelgen.recipes.catalog import find_recipe
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft

FUSE = ["fuse", "post_attention_layernorm", "mlp"]


@pytest.fixture
def project(cli, rmsnorm_project, tmp_path, monkeypatch):
    root = shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm")
    monkeypatch.chdir(root / "tests")
    return open_project(root)


def test_a_kernel_joins_and_the_owners_edits_stay(cli, project):
    notes = {
        project.sources / "layers.py": "\n\nMINE   =   1  # as I like it\n",
        project.sources / "rms_norm/kernel.py": "# tuned by me\n",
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


@pytest.mark.thorough
def test_a_format_1_project_builds_loads_and_takes_another_kernel(cli, tmp_path):
    root = released_project(1, "fusion", tmp_path)
    warned = cli("check", root, "--only", "logits").stderr
    assert "`kernelgen update fusion` fixes wrong results" in warned
    assert "also updates" in cli("new", "rope", "--out", root).stderr
    project = open_project(root)
    assert [kernel.recipe for kernel in project.kernels] == ["norm-mlp", "rope"]
    assert sorted(path.name for path in project.sources.glob("*.py")) == [
        "__init__.py",
        "layers.py",
    ]
    assert "kernelgen update" not in cli("check", root, "--only", "logits").stderr


@pytest.mark.thorough
def test_an_old_project_whose_update_conflicts_takes_no_kernel(cli, tmp_path):
    root = released_project(1, "norm", tmp_path)
    layers = root / "torch-ext/rmsnorm/layers.py"
    layers.write_text(layers.read_text().replace("import norm", "import norm  # mine"))
    before = read_tree(root)
    assert "kernelgen update" in cli("new", "rope", "--out", root, status=2).stderr
    assert read_tree(root) == before


@pytest.mark.thorough
def test_a_file_saved_while_a_kernel_is_tried_is_not_overwritten(project):
    draft = start_draft(find_destination(project.root, None, ProjectOptions()))
    draft = draft.with_kernel([find_recipe("rope")], Request())
    with (project.sources / "layers.py").open("a") as layers:
        layers.write("# saved meanwhile\n")
    before = read_tree(project.root)
    with pytest.raises(kernelgen.UsageError, match=r"layers\.py changed"):
        draft.write()
    assert read_tree(project.root) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["None", "--replaces", "MLP"], "None"),
        (["Exception", "--replaces", "MLP", "--blank"], "can't be named 'Exception'"),
        (["rmsnorm", "--out", "caf\udce9"], "isn't UTF-8 text"),
        (["rmsnorm", "--author", "Ren\udce9"], "isn't UTF-8 text"),
    ],
)
def test_a_name_that_no_file_can_hold_is_refused(cli, tmp_path, arguments, message):
    assert message in cli("new", *arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_a_description_stays_text(tmp_path):
    description = '```python\nKernelConfig({})\n```\n## Limits\n>>>>>>> \n<<<<<<< {{ x }} "\\'
    root = kernelgen.new("rope", description=description, out=tmp_path / "rope").root
    project = open_project(root)
    assert [use.layer for use in read_uses(project.card.read_text())] == ["Rope"]
    assert project.description == description
    assert kernelgen.update(root).diff == ""
