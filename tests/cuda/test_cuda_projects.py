"""Generated CUDA projects, compiled and linked for real, with or without a GPU."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import torch
from kernels._rust import Backend, Build
from loopback_hub import LoopbackHub
from torch._subclasses import FakeTensorMode

import kernelgen
from kernelgen.builder.archs import parse_archs
from kernelgen.builder.nvcc import OBJECTS
from kernelgen.builder.portability import portability_problem
from kernelgen.builder.toolchain import find_toolchain, run
from kernelgen.checks.harness.inventory import cuda_kernels

GPU = torch.cuda.is_available()
ARCH = "{}.{}".format(*torch.cuda.get_device_capability()) if GPU else "9.0"
DEFAULT_ARCHS = '["8.0", "8.9", "9.0", "10.0+PTX"]'

# One worker, so that it compiles once.
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("cuda-projects")]


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def build_for_one_gpu(root):
    replace(root / "build.toml", DEFAULT_ARCHS, f'["{ARCH}"]')
    return kernelgen.build(root).root


def binary_variant(root):
    (variant,) = root.glob("build/torch-stable-abi210-*")
    return variant


@pytest.fixture(scope="module")
def norm(tmp_path_factory):
    out = tmp_path_factory.mktemp("cuda") / "rmsnorm"
    return build_for_one_gpu(kernelgen.new("rmsnorm", backend="cuda", out=out).root)


@pytest.fixture(scope="module")
def fusion(norm):
    selectors = ["RMSNorm:*.post_attention_layernorm", "MLP:*.mlp"]
    root = kernelgen.fuse(selectors, backend="cuda", out=norm.with_name("fusion")).root
    shutil.copytree(norm / OBJECTS, root / OBJECTS)  # the norm needn't be compiled twice
    return build_for_one_gpu(root)


@pytest.fixture(scope="module")
def starter(norm):
    made = kernelgen.new("MyMLP", replaces="Qwen3MLP", backend="cuda", out=norm.with_name("own"))
    return build_for_one_gpu(made.root)


@pytest.fixture(scope="module")
def load_as_cuda_torch(tmp_path_factory, nvcc):
    """Beside a CPU-only Torch, a library with one empty function stands in for libtorch_cuda."""
    folder, toolchain = tmp_path_factory.mktemp("libraries"), find_toolchain()
    (folder / "stub.cpp").write_text('extern "C" void aoti_torch_get_current_cuda_stream() {}')
    run([toolchain.host, "-shared", "-fPIC", "stub.cpp", "-o", "libtorch_cuda.so"], folder)
    top = re.search(r" TOP=(.*)", run([nvcc, "--dryrun", "stub.cpp"], folder))[1]
    libraries = {"LD_LIBRARY_PATH": f"{folder}:{top}/lib64:{top}/lib"}

    def load(*targets, cuda="{}.{}".format(*toolchain.release)):  # noqa: B008
        command = [sys.executable, Path(__file__).with_name("cuda_user.py"), cuda, *targets]
        env = os.environ | ({} if torch.version.cuda else libraries)
        return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])

    return load


@pytest.mark.parametrize("name", ["norm", "fusion", "starter"])
def test_it_links_portably_and_kernel_builder_reads_its_manifest(name, request):
    root = request.getfixturevalue(name)
    assert portability_problem(binary_variant(root)) is None
    assert Build.open(root).general.backends == [Backend.CUDA]
    package = b"".join(path.read_bytes() for path in root.glob("torch-ext/**/*.py"))
    called = set(re.findall(rb"ops\.(cuda_\w+)", package))
    binary = next(binary_variant(root).glob("*.so")).read_bytes()
    assert called and all(op + b"(Tensor" in binary for op in called)
    assert b"import triton" not in package


@pytest.mark.parametrize("name", ["norm", "fusion"])
def test_coverage_proves_or_names_each_kernel_in_the_binary(name, request):
    root = request.getfixturevalue(name)
    sources = "".join(path.read_text() for path in root.glob("csrc/*"))
    written = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", sources)
    (result,) = kernelgen.check(root, only=["coverage"]).checks
    assert result.status == ("passed" if GPU else "skipped"), result.detail
    assert written and set(written) <= set(re.findall(r"\w+", result.detail))


def test_kernels_are_listed_whatever_their_linkage(nvcc, tmp_path):
    (tmp_path / "own.cu").write_text(
        'extern "C" __global__ void plain(float* x) { *x = 1; }\n'
        "namespace { template <class T> __global__ void hidden(T* x) { *x = 1; } }\n"
        "namespace counts { __device__ int calls; }\n"
        'extern "C" void launch(float* x) { hidden<<<1, 1>>>(x); }\n'
    )
    run([nvcc, "-shared", "-Xcompiler=-fPIC", "-cudart=none", "own.cu", "-o", "own.so"], tmp_path)
    assert [kernel.name for kernel in cuda_kernels(tmp_path / "own.so")] == ["hidden", "plain"]
    (tmp_path / "metal.so").write_bytes(b"\xcf\xfa\xed\xfe")
    assert cuda_kernels(tmp_path / "metal.so") == []


def test_two_versions_register_side_by_side(norm, tmp_path, load_as_cuda_torch):
    other = shutil.copytree(norm, tmp_path / "other")
    replace(other / "build.toml", "version = 1", "version = 2")
    first, second = load_as_cuda_torch(norm, kernelgen.build(other).root)
    assert first != second
    assert first.endswith("::cuda_rms_norm_forward") and second.endswith("::cuda_rms_norm_forward")


def test_another_cuda_version_gets_the_variant_without_a_binary(norm, load_as_cuda_torch):
    assert load_as_cuda_torch(norm, cuda="11.8") == [None]


def test_without_a_binary_a_cuda_tensor_gets_one_warning(norm, recwarn):
    package = kernels.get_local_kernel(norm, backend="cpu")
    runtime = sys.modules[f"{package.__name__}._support.runtime"]
    with FakeTensorMode():
        x = torch.empty(2, 8, device="cuda")
    assert not runtime.use_kernel(x) and not runtime.use_kernel(x)
    assert sum("no binary for Torch" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.skipif(GPU, reason="is about a machine with no GPU")
def test_a_push_checks_what_a_cpu_can_and_the_binary_loads_from_the_hub(
    norm, tmp_path, load_as_cuda_torch
):
    root = shutil.copytree(norm, tmp_path / "rmsnorm")
    with LoopbackHub(tmp_path / "hf") as hub:
        kernelgen.push("owner/rmsnorm", root)
        card = hub.files("owner/rmsnorm", "main")["README.md"].decode()
        (op,) = load_as_cuda_torch("owner/rmsnorm")
    built = kernels.Metadata.read_from_file(binary_variant(root) / "metadata.json")
    assert op == f"{built.id}::cuda_rms_norm_forward"
    assert "kernel-ran" in card and "rms_norm_backward" in card
    assert "kernel-ran" not in re.search(r"- Passed: .*", card)[0]


@pytest.mark.slow
def test_the_default_architectures(fusion, tmp_path):
    root = shutil.copytree(fusion, tmp_path / "fusion")
    replace(root / "build.toml", f'["{ARCH}"]', DEFAULT_ARCHS)
    variant = binary_variant(kernelgen.build(root).root)
    archs = kernels.Metadata.read_from_file(variant / "metadata.json").backend.archs
    assert archs == json.loads(DEFAULT_ARCHS)
    assert portability_problem(variant) is None


@pytest.mark.gpu
def test_a_gpu_that_the_binary_lacks_gets_an_error_that_names_both(norm, tmp_path):
    other = "8.0" if ARCH[0] != "8" else "9.0"
    root = kernelgen.build(shutil.copytree(norm, tmp_path / "other"), arch=other).root
    with pytest.raises(RuntimeError, match=f"{ARCH}.*{other}"):
        kernels.get_local_kernel(root)
    package = kernels.get_local_kernel(root, check_arch=False)
    run_norm, x = (
        sys.modules[f"{package.__name__}.rms_norm"].rms_norm,
        torch.ones(2, 8, device="cuda"),
    )
    with pytest.raises(RuntimeError, match=".*".join(parse_archs(a)[0].sm for a in (ARCH, other))):
        run_norm(x, None, 1e-6)
    assert (x + x).sum().item() == 32  # and CUDA still works


@pytest.mark.gpu
def test_two_versions_each_run_their_own_code(norm, tmp_path):
    other = shutil.copytree(norm, tmp_path / "other")
    replace(other / "csrc/rms_norm_forward.cu", "rstd = rsqrtf", "rstd = 2 * rsqrtf")
    x, found = torch.ones(2, 8, device="cuda"), []
    for root in (norm, kernelgen.build(other).root, norm):
        module = sys.modules[f"{kernels.get_local_kernel(root).__name__}.rms_norm"]
        found.append(module.rms_norm(x, None, 0.0).mean().item())
    assert found == pytest.approx([1, 2, 1])
