import codecs
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kernels
import pytest
from small_projects import PACKAGE, edit, metadata, triton_project, write
from typer.testing import CliRunner

import kernelgen
from kernelgen import KernelgenError, UsageError
from kernelgen.cli import app
from kernelgen.core.files import read_tree

ANSWER = f"{PACKAGE}/inner/answer.py"


@pytest.fixture
def root(tmp_path):
    return triton_project(tmp_path / "a project")


def built(root):
    kernelgen.build(root)
    return read_tree(root / "build")


def test_the_same_sources_give_the_same_bytes_anywhere(root, tmp_path):
    assert built(root) == built(triton_project(tmp_path / "elsewhere"))


def test_several_ranks_may_build_at_once(root, tmp_path):
    with ThreadPoolExecutor(8) as ranks:
        builds = [*ranks.map(kernelgen.build, [root] * 8)]
    assert sum(build.changed for build in builds) == 1
    assert read_tree(root / "build") == built(triton_project(tmp_path / "alone"))


def test_an_unchanged_build_touches_nothing(root):
    assert kernelgen.build(root).changed
    kernels.get_local_kernel(root)  # which may leave a __pycache__
    before = (root / "build/torch-cpu").stat().st_ino
    assert not kernelgen.build(root).changed
    assert (root / "build/torch-cpu").stat().st_ino == before


def test_the_loader_parses_every_variant(root):
    variants = kernelgen.build(root).variants
    assert variants == ("torch-cpu", "torch-cuda", "torch-rocm", "torch-metal")
    read = [kernels.Metadata.read_from_file(root / "build" / v / "metadata.json") for v in variants]
    assert {(str(m.name), m.version, m.license) for m in read} == {("small-one", 2, "MIT")}
    assert len({m.id for m in read}) == 4
    assert len({m.id.rpartition("_")[2] for m in read}) == 1


def test_the_loader_verifies_the_digest_and_a_build_repairs_it(root):
    for variant in kernelgen.build(root).variants:
        edit(root / "build" / variant / "inner/answer.py", "= 1", "= 7")
    with pytest.raises(RuntimeError, match=r"answer\.py"):
        kernels.get_local_kernel(root)
    assert kernelgen.build(root).changed
    assert kernels.get_local_kernel(root).ANSWER == 1


def test_two_versions_load_side_by_side(root, tmp_path):
    other = triton_project(tmp_path / "other")
    edit(other / ANSWER, "= 1", "= 2")
    first, second = (kernels.get_local_kernel(kernelgen.build(r).root) for r in (root, other))
    assert (first.ANSWER, second.ANSWER) == (1, 2)
    assert first._ops.add_op_namespace_prefix("f") != second._ops.add_op_namespace_prefix("f")


@pytest.mark.parametrize(("old", "new"), [("version = 2", "version = 3"), ("MIT", "ISC")])
def test_the_id_follows_the_manifest(root, old, new):
    kernelgen.build(root)
    before = metadata(root, "torch-cpu")["id"]
    edit(root / "build.toml", old, new)
    kernelgen.build(root)
    assert metadata(root, "torch-cpu")["id"] != before


def test_a_syntax_error_names_its_line_and_keeps_the_last_build(root):
    good = built(root)
    edit(root / ANSWER, "= 1", "= (")
    with pytest.raises(KernelgenError, match=r"answer\.py:3"):
        kernelgen.build(root)
    assert read_tree(root / "build") == good


def test_an_interrupt_while_swapping_keeps_the_last_build(root, monkeypatch):
    good, rename = built(root), Path.rename

    def interrupted(path, target):
        if path.parts[-2:] == ("new", "torch-cuda"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    edit(root / ANSWER, "= 1", "= 2")
    with pytest.raises(KeyboardInterrupt):
        kernelgen.build(root)
    assert read_tree(root / "build") == good
    assert not list(root.glob("build/.*"))


def test_stray_files_stay_home(root):
    good = built(root)
    strays = [".env", "key.pem", "answer.py~", "__pycache__/a.py", ".git/a.py", "_ops.py"]
    write(root / PACKAGE, dict.fromkeys(strays, "secret = 1\n"))
    assert built(root) == good


@pytest.mark.parametrize("target", ["../outside", "../outside/far.py", f"{PACKAGE}/inner"])
def test_links_out_of_the_project_or_to_folders_are_refused(root, target):
    write(root.parent, {"outside/far.py": ""})
    (root / PACKAGE / "linked.py").symlink_to(root / target)
    with pytest.raises(UsageError, match=r"linked\.py is a link"):
        kernelgen.build(root)


def test_a_link_inside_the_project_is_copied(root):
    (root / PACKAGE / "linked.py").symlink_to(root / ANSWER)
    files = built(root)
    assert files["torch-cpu/linked.py"] == files["torch-cpu/inner/answer.py"]


def test_crlf_and_a_bom_change_nothing(root, tmp_path):
    for name, content in read_tree(root).items():
        (root / name).write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    assert built(root) == built(triton_project(tmp_path / "clean"))


def test_a_folder_that_does_not_match_the_name_is_explained(root):
    edit(root / "build.toml", "small-one", "renamed")
    with pytest.raises(UsageError, match="must match `name`"):
        kernelgen.build(root)


def test_the_command_prints_the_variants_and_refuses_an_arch(root):
    result = CliRunner().invoke(app, ["build", str(root)])
    assert sorted(map(Path, result.stdout.splitlines())) == sorted(root.glob("build/*"))
    result = CliRunner().invoke(app, ["build", str(root), "--arch", "sm_90"])
    assert result.exit_code == 2 and "Leave out --arch" in result.stderr


def test_a_build_never_imports_torch(root):
    code = "import kernelgen, sys; kernelgen.build(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"
