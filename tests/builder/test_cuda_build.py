import logging
import platform
import re
import shutil

import kernels
import pytest
from loopback_hub import LoopbackHub
from small_projects import PACKAGE, cuda_project, edit, metadata, write

import kernelgen
from kernelgen import KernelgenError, UsageError
from kernelgen.builder import refresh
from kernelgen.builder.portability import portability_problem
from kernelgen.builder.toolchain import find_nvcc, find_toolchain
from kernelgen.core.files import read_tree
from kernelgen.core.project import open_project

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")]


@pytest.fixture(scope="module")
def first_build(tmp_path_factory):
    return kernelgen.build(cuda_project(tmp_path_factory.mktemp("first")))


@pytest.fixture
def root(first_build, tmp_path):
    """A built project, at a path that a shell would mangle."""
    return shutil.copytree(first_build.root, tmp_path / "it's $a project")


@pytest.fixture
def compiled(caplog, monkeypatch):
    """The files compiled since the last look."""
    logger = logging.getLogger("kernelgen")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "kernelgen")

    def look():
        names = re.findall(r"Compiling csrc/(\S+)", caplog.text)
        caplog.clear()
        return sorted(names)

    return look


def test_the_variants_and_their_metadata(first_build):
    name = f"torch-stable-abi210-{find_toolchain().cuda}-{platform.machine()}-linux"
    assert first_build.variants == ("torch-cpu", "torch-cuda", name)
    folders = [first_build.root / "build" / variant for variant in first_build.variants]
    read = [kernels.Metadata.read_from_file(folder / "metadata.json") for folder in folders]
    assert [found.backend.archs for found in read] == [None, None, ["9.0"]]
    assert len({found.id.rpartition("_")[2] for found in read}) == 1
    assert portability_problem(folders[2]) is None


def test_a_build_from_nothing_gives_the_same_bytes(first_build, tmp_path):
    again = kernelgen.build(cuda_project(tmp_path / "again"))
    assert read_tree(again.root / "build") == read_tree(first_build.root / "build")


def test_only_what_changed_is_compiled(root, compiled):
    assert not kernelgen.build(root).changed
    assert compiled() == []
    edit(root / PACKAGE / "inner/answer.py", "= 1", "= 2")
    kernelgen.build(root)
    assert compiled() == ["binding.cpp"]
    edit(root / "csrc/value.cuh", "= 1", "= 2")
    kernelgen.build(root)
    assert compiled() == ["binding.cpp", "fill.cu"]
    assert len(list(root.glob(".objects/*.o"))) == 4


def test_a_damaged_binary_is_linked_again(root, first_build, compiled):
    next(root.glob("build/*/*.so")).write_bytes(b"")
    assert kernelgen.build(root).changed
    assert compiled() == []
    assert read_tree(root / "build") == read_tree(first_build.root / "build")


def test_a_current_build_needs_no_toolkit(root, monkeypatch):
    for module in ("toolchain", "compiled"):
        monkeypatch.setattr(f"kernelgen.builder.{module}.find_nvcc", lambda: None)
    assert not kernelgen.build(root).changed


def test_a_refresh_keeps_the_architectures_and_a_build_takes_the_manifests(root):
    before = metadata(root)["id"]
    kernelgen.build(root, arch="sm_80+ptx")
    assert metadata(root)["id"] != before
    assert not refresh(open_project(root)).changed
    edit(root / PACKAGE / "inner/answer.py", "= 1", "= 2")
    assert refresh(open_project(root)).changed
    assert metadata(root)["backend"]["archs"] == ["8.0+PTX"]
    kernelgen.build(root)
    assert metadata(root)["backend"]["archs"] == ["9.0"]


def test_an_architecture_that_nvcc_lacks_is_refused_if_asked_for_and_else_left_to_ptx(root):
    with pytest.raises(UsageError, match=r"can't compile for sm_990\.\nIt knows .*sm_90"):
        kernelgen.build(root, arch="sm_990")
    edit(root / "build.toml", '"9.0"', '"9.0", "99.0"')
    kernelgen.build(root)
    assert metadata(root)["backend"]["archs"] == ["9.0+PTX"]


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        ("csrc/fill.cu", "= kValue", "= kTypo", r"csrc/fill\.cu\(2\): error.*kTypo"),
        ("csrc/host.cpp", "return 0", "return typo", r"csrc/host\.cpp:1:\d+: error.*typo"),
        ("csrc/host.cpp", "return 0", "int lost(); return lost()", r"Nothing defines lost\(\)"),
    ],
)
def test_an_error_names_its_place_and_keeps_the_last_build(root, path, old, new, message):
    good = read_tree(root / "build")
    edit(root / path, old, new)
    with pytest.raises(KernelgenError, match=message):
        kernelgen.build(root)
    assert read_tree(root / "build") == good


def test_a_missing_host_compiler_says_what_to_install(root, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-g++")
    with pytest.raises(UsageError, match=r"no no-such-g\+\+\.\nInstall g\+\+"):
        kernelgen.build(root)


@pytest.mark.skipif(platform.libc_ver()[1] < "2.30", reason="needs a glibc that has gettid")
def test_push_refuses_a_new_glibc_unless_told(root, tmp_path, compiled, caplog):
    source = "#include <unistd.h>\nint host() { return gettid(); }\n"
    kernelgen.build(write(root, {"csrc/host.cpp": source, "CARD.md": ""}))
    assert "needs GLIBC_2.30" in caplog.text
    with LoopbackHub(tmp_path / "hf") as hub:
        with pytest.raises(KernelgenError, match=r"(?s)GLIBC_2\.30.*conda.*--allow-unportable"):
            kernelgen.push("owner/small-one", root)
        assert not hub.writes
        # Told to, it goes on to the check, which needs the model that this project lacks.
        with pytest.raises(KernelgenError, match=r"model-config\.json is missing"):
            kernelgen.push("owner/small-one", root, allow_unportable=True)
