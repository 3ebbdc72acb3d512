import re

import pytest
import torch
from faults import FAULTS, OP, edited
from loopback_hub import LoopbackHub

import kernelgen

pytestmark = pytest.mark.thorough


def cases(*, by_default=None):
    for fault in FAULTS:
        marks = [pytest.mark.gpu] * (fault.where == "gpu")
        if fault.where == "cpu":
            marks.append(
                pytest.mark.skipif(torch.cuda.is_available(), reason="for the interpreter")
            )
        if by_default and fault.name != by_default:
            marks.append(pytest.mark.slow)
        yield pytest.param(fault, id=fault.name, marks=marks)


@pytest.fixture
def planted(fault, request, tmp_path):
    return edited(request.getfixturevalue(fault.project), tmp_path, fault.edits)


@pytest.mark.parametrize("fault", list(cases()))
def test_the_right_check_fails(fault, planted):
    report = kernelgen.check(planted, only=[fault.check])
    (result,) = report.checks
    assert result.status == "failed" and not report.ok, result.detail
    assert re.search(fault.says, result.detail), result.detail
    assert result.detail.endswith(f"Replay: kernelgen check {planted} --only {fault.check}")


@pytest.mark.parametrize("fault", list(cases(by_default="rule-misses-the-head-norms")))
def test_push_refuses(fault, planted, tmp_path):
    with LoopbackHub(tmp_path / "hf") as hub:
        with pytest.raises(kernelgen.KernelgenError) as refusal:
            kernelgen.push("owner/repo", planted)
        assert "Replay: kernelgen check" in str(refusal.value)
        assert not hub.repos


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault.where], ids=lambda f: f.name)
def test_the_anchors_of_other_machines_still_hold(planted):
    assert kernelgen.build(planted).variants


def test_dropout_that_is_left_out_fails_train(tmp_path):
    project = kernelgen.fuse(["ln_2", "mlp"], model="gpt2", out=tmp_path / "right").root
    assert kernelgen.check(project, only=["train"]).checks[0].status == "passed"
    wrong = edited(project, tmp_path / "wrong", [("layers.py", "return self.dropout(", "return (")])
    report = kernelgen.check(wrong, only=["logits", "train"])
    assert [check.status for check in report.checks] == ["passed", "failed"]


@pytest.mark.parametrize("warns, status", [("True", "failed"), ("not fall_back('half')", "passed")])
def test_only_its_own_warning_excuses_a_fall_back(rmsnorm_project, tmp_path, warns, status):
    condition = f"if (x.dtype == torch.float16 and {warns}) or not (use_kernel("
    edits = [(OP, "runtime import", "@ fall_back,"), (OP, "if not (use_kernel(", condition)]
    project = edited(rmsnorm_project, tmp_path, edits)
    _, launches = kernelgen.check(project, only=["widths", "launches"]).checks  # 102,400 warns
    assert launches.status == status, launches.detail
