import shutil

import pytest

import kernelgen

pytestmark = pytest.mark.thorough


def edited(case, folder, file, old, new):
    project = shutil.copytree(case.project, folder / case.project.name)
    (path,) = project.glob(f"torch-ext/*/{file}")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return project


def test_a_generated_package_passes(cases):
    report = kernelgen.check(cases("fused").project, only=["lora", "offload", "tp"])
    assert {c.name: c.status for c in report.checks} == dict.fromkeys(
        ["lora", "offload", "tp"], "passed"
    )
    assert "A rank holds 5" in report.checks[-1].detail


def test_reading_a_wrapped_layers_weight_fails_lora_and_offload(cases, tmp_path):
    bypass = "hidden @ self.down_proj.weight.T"
    project = edited(
        cases("fused"), tmp_path, "layers.py", "project(hidden, self.down_proj)", bypass
    )
    lora, offload = kernelgen.check(project, only=["lora", "offload"]).checks
    assert (lora.status, offload.status) == ("failed", "failed")
    assert "child.weight" in lora.detail
    assert "child.weight" in offload.detail


@pytest.mark.parametrize("name", ["fsdp", pytest.param("tp", marks=pytest.mark.slow)])
def test_concatenating_each_ranks_slices_fails(cases, tmp_path, name):
    guard = 'not hasattr(target, "placements")'
    project = edited(cases("fused"), tmp_path, "_support/conversion.py", guard, "True")
    (result,) = kernelgen.check(project, only=[name]).checks
    assert result.status == "failed"
    assert "output is off by" in result.detail
    assert "ConcatenateRows" in result.detail
