"""What a CUDA build settles before it compiles anything."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_projects import cuda_project, edit, write

import kernelgen
from kernelgen import UsageError
from kernelgen.builder.archs import Arch, parse_archs
from kernelgen.builder.native import read_native, unlisted
from kernelgen.builder.portability import is_too_new
from kernelgen.builder.toolchain import find_nvcc
from kernelgen.builder.variant import content_hash, read_sources
from kernelgen.core.project import open_project

archs = st.builds(
    Arch, st.integers(5, 19), st.integers(0, 9), st.sampled_from(["", "a", "f"]), st.booleans()
)


@pytest.fixture
def root(tmp_path):
    return cuda_project(tmp_path / "project")


@given(archs, st.sampled_from(["sm_{}{}", " SM{}{}", "{}{}", "{}.{}", "compute_{}{}"]))
def test_every_spelling_of_an_architecture(arch, spelling):
    typed = spelling.format(arch.major, arch.minor) + arch.suffix + "+ptx" * arch.ptx
    assert parse_archs(typed) == parse_archs(str(arch)) == (arch,)


def test_a_list_is_sorted_and_merged():
    found = parse_archs(["sm_100, 8.0;90", "9.0+PTX "])
    assert list(map(str, found)) == ["8.0", "9.0+PTX", "10.0"]
    assert found[1].flags == [
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]


@pytest.mark.parametrize("typed", ["", "9", "h100", "9.0.1", "sm_90 -G", []])
def test_what_is_not_an_architecture(typed):
    with pytest.raises(UsageError, match="isn't a GPU architecture"):
        parse_archs(typed)


@pytest.mark.parametrize(
    ("newest", "first_too_new"),
    [
        ("GLIBC_2.28", "GLIBC_2.29"),
        ("GLIBC_2.3.4", "GLIBC_ABI_DT_RELR"),
        ("GLIBCXX_3.4.24", "GLIBCXX_3.4.25"),
        ("CXXABI_1.3.11", "CXXABI_1.3.12"),
        ("GCC_7.0.0", "GCC_12.0.0"),
        ("libcudart.so.13", "GLIBC_3.0"),
    ],
)
def test_symbol_versions_against_manylinux(newest, first_too_new):
    assert not is_too_new(newest)
    assert is_too_new(first_too_new)


def test_nvcc_is_looked_for_under_cuda_home_then_on_path_then_in_wheels(tmp_path, monkeypatch):
    places = ["home/bin/nvcc", "path/nvcc", "site/nvidia/cu99/bin/nvcc"]
    write(tmp_path, dict.fromkeys(places, ""))
    monkeypatch.setenv("CUDA_HOME", f"{tmp_path}/home ")
    monkeypatch.setenv("PATH", f"{tmp_path}/path")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for place in reversed(places):
        (tmp_path / place).chmod(0o755)
        assert find_nvcc() == tmp_path / place


def test_a_missing_toolkit_says_what_to_install(root, monkeypatch):
    monkeypatch.setattr("kernelgen.builder.toolchain.find_nvcc", lambda: None)
    with pytest.raises(UsageError, match=r"no nvcc\.\n.*`cuda` extra.*CUDA_HOME"):
        kernelgen.build(root)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("csrc/host.cpp", "csrc/gone.cpp", r"gone\.cpp is missing"),
        ("csrc/host.cpp", "../host.cpp", "leads out of the project"),
        ('["9.0"]', '"9.0"', "Make it a list"),
        ('["9.0"]', '["hopper"]', "isn't a GPU architecture"),
        ('"2.10"', '"2.9"', "2.10 or later"),
        ('stable-abi = { cuda = "2.10" }', "", "2.10 or later"),
        ("cpp-cuda", "cpp-cpu", "compiles only"),
    ],
)
def test_a_bad_manifest_is_explained(root, old, new, message):
    edit(root / "build.toml", old, new)
    with pytest.raises(UsageError, match=message):
        kernelgen.build(root)


def test_the_hash_follows_cuda_sources_and_flags_but_not_line_ends_or_gpus(root):
    def current():
        return content_hash(project := open_project(root), read_sources(project))

    first = current()
    write(root, {"csrc/value.cuh": "\ufeffconstexpr int kValue = 1;\r\n"})
    edit(root / "build.toml", '"9.0"', '"8.0"')
    assert current() == first
    edit(root / "csrc/value.cuh", "1", "2")
    second = current()
    edit(root / "build.toml", "depends", 'cuda-flags = ["--use_fast_math"]\ndepends')
    assert len({first, second, current()}) == 3


def test_a_source_that_is_not_listed_is_noticed(root):
    project = open_project(write(root, {"csrc/new.cu": "", "csrc/notes.txt": ""}))
    assert unlisted(project, read_native(project)) == ["csrc/new.cu"]
