"""Each key of build.toml that kernel-builder reads is honoured, or refused by name."""

import re

import kernels
import pytest
from kernels._rust import Build
from small_projects import PACKAGE, cuda_project, edit, metadata, triton_project

import kernelgen
from kernelgen import UsageError
from kernelgen.builder.settings import _KEYS, DEVICES


def add(root, table, line):
    manifest = root / "build.toml"
    if f"[{table}]\n" not in manifest.read_text():
        manifest.write_text(f"{manifest.read_text()}\n[{table}]\n")
    edit(manifest, f"[{table}]\n", f"[{table}]\n{line}\n")
    return root


def known_to_kernel_builder(root):
    with pytest.raises(ValueError, match="Expected one of") as refusal:
        Build.open(root)
    return set(re.findall(r"[\w-]+", str(refusal.value).rpartition("Expected one of")[2]))


@pytest.mark.parametrize("table", _KEYS)
def test_every_key_of_kernel_builder_is_in_our_lists(tmp_path, table):
    make = triton_project if table == "torch-noarch" else cuda_project
    root = add(make(tmp_path), table.replace("kernel", "kernel.small"), "x = 1")
    assert known_to_kernel_builder(root) <= set(" ".join(_KEYS[table]).split())


def test_the_backends_are_kernel_builders(tmp_path):
    edit(triton_project(tmp_path) / "build.toml", "rocm", "amd")
    assert known_to_kernel_builder(tmp_path) == set(DEVICES)
    with pytest.raises(UsageError, match="`backends` under"):
        kernelgen.build(tmp_path)


@pytest.mark.parametrize(
    ("make", "table", "line", "message"),
    [
        (triton_project, "general", "kernel-depends = []", r"honour `kernel-depends` under \[gen"),
        (triton_project, "general", "python_depends = []", "Did you mean python-depends"),
        (triton_project, "general", 'python-depends = "einops"', "Make it a list"),
        (triton_project, "general", "source = 1", "Make it a quoted string"),
        (triton_project, "general", 'build-layout = "zip"', "`build-layout`"),
        (triton_project, "general.cuda", 'minver = "12.8"', r"`minver` under \[general.cuda\]"),
        (triton_project, "general.hub", 'repo = "a/b"', "Did you mean repo-id"),
        (triton_project, "torch-noarch", 'rocm_archs = ["gfx942"]', "honour `rocm_archs`"),
        (triton_project, "kernel.mine", 'src = ["a.cu"]', "honour `kernel`"),
        (triton_project, "tool.ruff", "fix = true", "unknown key `tool`"),
        (cuda_project, "torch", 'maxver = "2.12"', r"honour `maxver` under \[torch\]"),
        (cuda_project, "kernel.small", 'cuda-minver = "13.0"', r"under \[kernel.small\]"),
        (cuda_project, "kernel.cpu", 'language = "cpp-cpu"', r"`language` under \[kernel.cpu\]"),
        (cuda_project, "kernel.b", 'language = "cpp-cuda"\ndepends = ["cutlass_4_0"]', "`depends`"),
        (
            cuda_project,
            "kernel.b",
            'language = "cpp-cuda"\ncuda-capabilities = ["8.0"]',
            "same GPUs",
        ),
    ],
)
def test_what_is_not_honoured_is_named(tmp_path, make, table, line, message):
    with pytest.raises(UsageError, match=message):
        kernelgen.build(add(make(tmp_path), table, line))
    assert not (tmp_path / "build").exists()


def test_dependencies_and_origins_reach_the_loader_and_the_id(tmp_path):
    root = kernelgen.build(triton_project(tmp_path)).root
    plain = metadata(root, "torch-cpu")["id"]
    add(root, "general", 'python-depends = ["einops"]\nupstream = "https://example.org/a.git"')
    add(root, "general.cuda", 'python-depends = ["nvidia-cutlass-dsl"]')
    kernelgen.build(root)
    cpu, cuda = (
        kernels.Metadata.read_from_file(root / f"build/torch-{device}/metadata.json")
        for device in ("cpu", "cuda")
    )
    assert cpu.python_depends == ["einops"] and cpu.upstream == "https://example.org/a.git"
    assert cuda.python_depends == ["einops", "nvidia-cutlass-dsl"] and cpu.id != plain


def test_pyext_chooses_the_data_files(tmp_path):
    root = add(triton_project(tmp_path), "torch-noarch", 'pyext = ["py", "bin"]')
    (root / PACKAGE / "table.bin").write_bytes(b"\xff\r\n")
    (root / PACKAGE / "notes.json").write_text("{}")
    kernelgen.build(root)
    assert (root / "build/torch-cpu/table.bin").read_bytes() == b"\xff\r\n"
    assert not (root / "build/torch-cpu/notes.json").exists()
