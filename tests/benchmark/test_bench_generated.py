"""A project as kernelgen writes it, with three kernels."""

import json

import pytest
from bench_support import CONFIG, bench_on_cpu, failures
from kernels import get_local_kernel

import kernelgen
from kernelgen.core.project import open_project

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    (folder / "tiny.json").write_text(json.dumps(CONFIG))
    where = {"out": folder / "three", "model": folder / "tiny.json"}
    kernelgen.new("attention", **where)
    kernelgen.fuse(["RMSNorm:*.post_attention_layernorm", "MLP:*.mlp"], **where)
    kernelgen.new("rmsnorm", **where)
    return open_project(where["out"])


def test_each_generated_kernel_is_timed_in_its_place(project, quick, monkeypatch):
    # Its references stand in for Triton, whose interpreter is unreliable in bfloat16.
    package = get_local_kernel(kernelgen.build(project.root).root)
    monkeypatch.setattr(package._support.backend, "INTERPRETED", False)
    results = bench_on_cpu(project, shapes=["70+backward", "1x576"], only=["model"])
    assert failures(results) == {}
    # The head norms are inside the attention kernel, so the norm kernel has no case 16 wide.
    shapes = ["70x64+backward", "70x64x96+backward", "70x64+backward", "1x576"]
    assert [case.shape for case in results.cases if not case.whole_model] == shapes
    assert [verdict.pays is None for verdict in results.verdicts] == [False] * 3


@pytest.mark.gpu
def test_on_a_gpu_every_case_has_its_times(project):
    shapes = ["1", "512+backward"]
    results = kernelgen.bench(project.root, shapes=shapes, only=["model"], peers=["torch"])
    assert failures(results) == {}
    assert all(figure.time(case.clock) for case in results.cases for figure in case.figures)
