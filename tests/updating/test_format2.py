"""Projects that kernelgen 0.2.0 wrote open, load and update, and keep their owners' edits."""

import copy
import tarfile
from pathlib import Path

import fixtures
import pytest
import torch
from accuracy import DEVICE
from fixtures import released_project
from training.tiny_models import assert_close

import kernelgen
from kernelgen.core.files import read_tree
from kernelgen.core.generator import VERSION
from kernelgen.core.project import open_project, warn_of_fixes
from kernelgen.model import build_twin, project_model
from kernelgen.recipes.catalog import recipes

with tarfile.open(Path(fixtures.__file__).with_name("format2.tar.xz")) as archive:
    NAMES = sorted({name.split("/")[0] for name in archive.getnames()})
OWN_FUNCTION = "\n\ndef mine():\n    return 1  # mine\n"


def test_every_recipe_has_a_project_that_opens(tmp_path):
    projects = [open_project(released_project(2, name, tmp_path)) for name in NAMES]
    assert {project.generator for project in projects} == {"0.2.0"}
    frozen = {kernel.recipe for project in projects for kernel in project.kernels}
    assert frozen >= {recipe.name for recipe in recipes()}
    assert "merge-weights" in NAMES


def assert_loads_as_stock(root, twin, checkpoint):
    inputs = {name: tensor.to(DEVICE) for name, tensor in twin.inputs().items()}
    with torch.no_grad():
        found = kernelgen.from_pretrained(checkpoint, root).to(DEVICE)(**inputs)[0]
        assert_close(found, copy.deepcopy(twin.model).to(DEVICE)(**inputs)[0])


def edit(root):
    """Adds a function to layers.py, and a comment inside one of the kernels, if there are any."""
    sources = open_project(root).sources
    (sources / "layers.py").write_text((sources / "layers.py").read_text() + OWN_FUNCTION)
    kernels = [
        p for p in sorted(sources.glob("*/*kernel.py")) if "\n    tl.store(" in p.read_text()
    ]
    for path in kernels[:1]:
        head, store, tail = path.read_text().rpartition("\n    tl.store(")
        path.write_text(head + "\n    # mine" + store + tail)
    return 1 + len(kernels[:1])


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_a_project_loads_as_it_is_and_updates_with_an_edit_kept(name, tmp_path):
    root, checkpoint = released_project(2, name, tmp_path), tmp_path / "model"
    twin = build_twin(project_model(open_project(root)))
    twin.model.save_pretrained(checkpoint)
    is_triton = open_project(root).backend == "triton"  # a CUDA build takes a minute
    if is_triton:
        assert_loads_as_stock(root, twin, checkpoint)

    edits, before = edit(root), open_project(root).kernels
    updated = kernelgen.update(root)
    assert (updated.conflicts, updated.fault, updated.breaks, updated.kept) == ((), None, (), ())
    assert sum(text.count(b"# mine") for text in read_tree(root / "torch-ext").values()) == edits
    assert (open_project(root).generator, open_project(root).kernels) == (VERSION, before)
    if is_triton:
        assert_loads_as_stock(root, twin, checkpoint)


@pytest.mark.thorough
def test_an_unedited_project_becomes_what_is_written_today(tmp_path):
    old = kernelgen.update(released_project(2, "decoder-layer", tmp_path)).root
    fresh = kernelgen.new("decoder-layer", out=tmp_path / "today" / "decoder-layer").root
    assert read_tree(old) == read_tree(fresh)


@pytest.mark.thorough
def test_a_shipped_file_that_only_the_owner_imports_is_updated_too(rmsnorm_project, tmp_path):
    root = released_project(2, "decoder-layer", tmp_path)
    sources = open_project(root).sources
    (sources / "mine.py").write_text("from ._support.stock_names import accept_stock_names\n")
    assert kernelgen.update(root).kept == ()
    name = "_support/stock_names.py"
    assert (sources / name).read_text() == (
        open_project(rmsnorm_project).sources / name
    ).read_text()
    assert not (sources / "layer_norm" / "kernel.py").exists()


@pytest.mark.thorough
def test_an_edited_file_that_runs_only_as_its_folder_is_imported_is_updated_too(tmp_path):
    root = released_project(2, "moe-experts", tmp_path)
    edited = open_project(root).sources / "mlp" / "__init__.py"
    edited.write_text("# mine\n" + edited.read_text())
    updated = kernelgen.update(root)
    assert (updated.conflicts, updated.fault, updated.kept) == ((), None, ())
    assert edited.read_text().startswith("# mine")


def test_an_owner_is_told_of_the_fixes(tmp_path, caplog):
    root = released_project(2, "rope", tmp_path)
    warn_of_fixes(open_project(root))
    assert f"`kernelgen update {root}` fixes wrong results in replaced functions" in caplog.text
