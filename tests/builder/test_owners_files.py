"""A build removes nothing that it didn't write, and ships nothing that git ignores."""

import json
import subprocess

import pytest
from small_projects import PACKAGE, cuda_project, edit, triton_project, write

import kernelgen
from kernelgen import KernelgenError, UsageError
from kernelgen.core.files import read_tree

THEIRS = json.dumps({"name": "small-one", "id": "_small_one_cuda_1a2b3c4", "digest": {"files": {}}})
PRIVATE = {f"{PACKAGE}/credentials.json": "{}", f"{PACKAGE}/inner/local settings.py": "KEY = ("}


@pytest.fixture
def root(tmp_path):
    return triton_project(tmp_path / "repo" / "a project")


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


def shipped(root):
    kernelgen.build(root)
    return set(read_tree(root / "build/torch-cpu")) - {"metadata.json", "_ops.py"}


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("torch213-cu130-x86_64-linux/metadata.json", "torch213-cu130-x86_64-linux"),
        ("torch-cuda/metadata.json", "torch-cuda"),
        ("lib/setuptools_output.py", "lib"),
        ("torch-cpu/inner/mine.py", "torch-cpu/inner/mine.py"),
    ],
)
def test_what_someone_else_put_among_the_variants_stays_and_is_named(root, name, named):
    kernelgen.build(root)
    before = read_tree(write(root / "build", {name: THEIRS}))
    edit(root / PACKAGE / "inner/answer.py", "= 1", "= 2")
    with pytest.raises(UsageError, match=f"didn't write .*build/{named}, so"):
        kernelgen.build(root)
    assert read_tree(root / "build") == before


def test_loose_files_stay_and_our_own_stale_variants_go(root):
    kernelgen.build(root)
    loose = {"notes.txt": "mine", ".cache/a": "mine"}
    write(root / "build", {**loose, "torch-rocm/.DS_Store": ""})
    edit(root / "build.toml", ', "rocm", "metal"', "")
    kernelgen.build(root)
    left = {path.name for path in (root / "build").iterdir()}
    assert left == {"notes.txt", ".cache", "torch-cpu", "torch-cuda"}
    assert not kernelgen.build(root).changed


@pytest.mark.parametrize(
    ("repository", "rules"),
    [
        (None, ".gitignore"),
        (None, f"{PACKAGE}/.gitignore"),
        (".", ".gitignore"),
        (".", ".git/info/exclude"),
        ("..", "../.gitignore"),
    ],
)
def test_what_git_ignores_is_left_out(root, repository, rules):
    public = shipped(root)
    if repository:
        git(root / repository, "init")
    write(root, {**PRIVATE, rules: "\ufeffcredentials.*\r\nlocal*.py\r\n"})
    (root / PACKAGE / "link.json").symlink_to("credentials.json")
    assert shipped(root) == public


def test_a_repository_that_ignores_the_whole_project_hides_only_what_the_project_does(root):
    public = shipped(root)
    git(root.parent, "init")
    write(root, {**PRIVATE, "../.gitignore": "*\n", ".gitignore": "*.json\nlocal*\n"})
    assert shipped(root) == public


def test_a_file_that_is_tracked_or_excepted_is_shipped(root):
    git(root, "init")
    data = {f"{PACKAGE}/{name}.json": "{}" for name in ("tracked", "excepted", "private")}
    write(root, {**data, ".gitignore": "*.json\n!excepted.json\n"})
    git(root, "add", "--force", f"{PACKAGE}/tracked.json")
    assert {name for name in shipped(root) if "json" in name} == {"tracked.json", "excepted.json"}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (triton_project, f"{PACKAGE}/inner/answer.py"),
        (triton_project, f"{PACKAGE}/tuning.json"),
        (triton_project, "build.toml"),
        (cuda_project, "csrc/value.cuh"),
    ],
)
def test_conflict_marks_are_refused_even_inside_a_string(tmp_path, make, name):
    write(make(tmp_path), {name: '"""\n<<<<<<< yours\na\n=======\nb\n>>>>>>> new\n"""\n'})
    with pytest.raises(KernelgenError, match=f"{name}:2 has a merge conflict"):
        kernelgen.build(tmp_path)
