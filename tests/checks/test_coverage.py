"""Which kernels `check` finds in a package, and what it says of those that never ran."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from faults import LAYERS, at_top, edited, in_forward
from loopback_hub import LoopbackHub
from mutants import kernels_of

import kernelgen
from kernelgen.checks.harness.inventory import _bare_name, triton_kernels
from kernelgen.core.project import open_project

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="for the interpreter")

SOURCE = b"""
import torch, triton
from triton import jit as compiled

@triton.jit
def value(x): return x

@triton.jit
def helper(p): tl.store(p, 1)

@triton.jit
def unused_helper(): tl.debug_barrier()

@triton.autotune([], [])
@triton.jit(do_not_specialize=["n"])
def tuned(p, n): helper(p); both(p)

@triton.jit
def both(p): tl.store(p, value(2))

@compiled
def renamed(p): tl.store(p + tl.program_id(0), 1)

@torch.jit.script
def scripted(x): x.add_(1)

def launch(p):
    @triton.jit
    def nested(p): tl.store(p + tl.program_id(0), 1)
    both[(1,)](p)
"""
OWN_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def scale_rows(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + index, {factor} * tl.load(x_ptr + index, index < count), index < count)

def copied(x):
    y = torch.empty_like(x)
    scale_rows[(triton.cdiv(x.numel(), 4096),)](x, y, x.numel(), BLOCK=4096)
    return y
"""


def test_kernels_are_told_from_device_functions():
    found = triton_kernels({"op/kernel.py": SOURCE})
    assert {kernel.name for kernel in found} == {"tuned", "both", "renamed", "nested"}


@pytest.mark.parametrize(
    "mangled",
    ["4normPf", "L4norm4Args", "4normIfLi2EEv4Args", "N2ns12_GLOBAL__N_14normIfEEv4Args"],
)
def test_a_cuda_kernel_is_named_as_the_profiler_names_it(mangled):
    assert _bare_name(mangled) == "norm"


def with_own_kernel(project, folder, condition, factor=1):
    rows = "hidden_states.numel() // hidden_states.shape[-1]"
    call = in_forward(
        f"if not torch.is_grad_enabled() and {condition.format(rows=rows)}:",
        "    hidden_states = copied(hidden_states.contiguous())",
    )
    root = edited(project, folder, [at_top(""), call])
    with (open_project(root).sources / LAYERS).open("a") as layers:
        layers.write(OWN_KERNEL.format(factor=factor))
    return root


@pytest.mark.thorough
@pytest.mark.parametrize("condition", ["{rows} >= 10_000", "hidden_states.shape[-1] >= 1024"])
@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (-1, "failed")])
def test_an_owners_kernel_is_reached_past_its_threshold(
    rmsnorm_project, tmp_path, condition, factor, status
):
    project = with_own_kernel(rmsnorm_project, tmp_path, condition, factor)
    (result,) = kernelgen.check(project, only=["coverage"]).checks
    assert result.status == status and "scale_rows" in result.detail, result.detail


@pytest.mark.thorough
def test_one_that_is_out_of_reach_is_named_on_the_card(rmsnorm_project, tmp_path):
    project = with_own_kernel(rmsnorm_project, tmp_path, "{rows} > 10**7", factor=-1)
    with LoopbackHub(tmp_path / "hf") as hub:
        kernelgen.push("owner/repo", project)
        card = hub.files("owner/repo", "v1")["README.md"].decode()
    assert f"Not proved, 1 of 4 kernels: scale_rows ({LAYERS})" in card


@pytest.mark.thorough
def test_a_kernel_that_the_model_never_launches_is_proved_by_its_test(tmp_path):
    """GPT-NeoX's MLP has no gate, and `project_many` takes only one that has."""
    root = kernelgen.new("decoder-layer", model="gpt_neox", out=tmp_path).root
    (result,) = kernelgen.check(root, only=["coverage"]).checks
    assert result.status == "passed" and "project_many" in result.detail, result.detail


@interpreted
@pytest.mark.thorough
@pytest.mark.parametrize(
    "project",
    [
        "decoder_layer_project",
        "mixture_project",
        "loss_project",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("fusion_project", "attention_project", "gated_norm_project")
        ),
    ],
)
def test_a_projects_own_tests_launch_each_of_its_kernels(project, request, tmp_path):
    root, launched = request.getfixturevalue(project), tmp_path / "launched"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    variables = {**os.environ, "LAUNCHED": str(launched), "PYTHONPATH": paths}
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-q",
        "-pnoting_launches",
        "-pno:cacheprovider",
    ]
    subprocess.run(command, cwd=root, env=variables, check=True)
    assert {kernel.name for kernel in kernels_of(root)} == set(launched.read_text().split())
