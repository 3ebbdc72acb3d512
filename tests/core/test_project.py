import shutil

import pytest

from kernelgen import UsageError
from kernelgen.core.errors import SeveralProjects
from kernelgen.core.project import KernelEntry, find_project, open_project


@pytest.fixture
def root(rmsnorm_project, tmp_path):
    return shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm")


def rewrite(path, change):
    path.write_bytes(change(path.read_text()).encode())


def test_a_generated_project_opens(root):
    project = open_project(root)
    assert (project.name, project.version, project.backend) == ("rmsnorm", 1, "triton")
    assert project.kernels == (KernelEntry("CustomRMSNorm", "rmsnorm"),)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n\n# a note\n" + text.replace("\n", "  # why\n\n"),
        lambda text: text.replace(" = ", "   =\t").replace('"triton"', '" Triton "').rstrip(),
    ],
)
def test_it_reads_the_same_however_it_was_saved(root, save):
    before = open_project(root)
    for name in ("kernelgen.toml", "build.toml"):
        rewrite(root / name, save)
    assert open_project(root) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "format = 3\nnovelty = 1", "Upgrade kernelgen"),
        ("format = 2", 'format = "2"', "whole number"),
        ("format = 2", "", "has no `format`"),
        ('generator = "', 'generator = "v', "isn't a version"),
        ('"rmsnorm"', '"rmsnorm"\nrequest = 1', "a table"),
        ("backend =", "backned =", "unknown key `backned`.\nDid you mean backend"),
        ("recipe =", "recipy =", "unknown key `recipy`"),
        ('"triton"', '"tritn"', "Did you mean triton"),
        ('"triton"', "triton", "isn't valid TOML.*line 4"),
    ],
)
def test_a_bad_manifest_names_the_cause(root, old, new, message):
    rewrite(root / "kernelgen.toml", lambda text: text.replace(old, new))
    with pytest.raises(UsageError, match=message):
        open_project(root)


def test_it_is_found_from_inside_and_from_above(root):
    assert find_project(root / "torch-ext").root == find_project(root.parent).root == root


def test_among_several_only_a_name_decides(root):
    other = shutil.copytree(root, root.with_name("my_norm"))
    assert find_project(root.parent, prefer="My-Norm").root == other
    with pytest.raises(SeveralProjects, match="my_norm, rmsnorm"):
        find_project(root.parent, prefer="repo")
