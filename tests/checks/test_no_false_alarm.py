import pytest
import torch
from faults import FUSION, NORM, REWRITES, edited

import kernelgen

pytestmark = pytest.mark.thorough

GPU = torch.cuda.is_available()
NOT_RUN = set() if GPU else {"bfloat16", "cuda-graph", "streams", "large"}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


def not_passed(report):
    return {c.name: c.detail for c in report.checks if c.status != "passed"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("project", [NORM, FUSION])
def test_generated_projects_pass(project, seed, request):
    report = kernelgen.check(request.getfixturevalue(project), seed=seed)
    assert report.ok, not_passed(report)
    assert not_passed(report).keys() == NOT_RUN | {"real-weights"}
    assert report.model == "Qwen/Qwen3-0.6B"
    assert report.versions["torch"] == torch.__version__


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_in_plain_pytorch_passes(rmsnorm_project, tmp_path, seed):
    project = edited(rmsnorm_project, tmp_path, REWRITES["plain-pytorch"])
    report = kernelgen.check(project, only=["model", "layer"], seed=seed)
    assert report.ok, not_passed(report)
    details = {c.name: c.detail for c in report.with_status("passed")}
    assert "plain PyTorch" in details["kernel-ran"]
    assert "bfloat16" in details


@pytest.mark.parametrize("seed", SEEDS)
def test_another_summation_order_passes(rmsnorm_project, tmp_path, seed):
    project = edited(rmsnorm_project, tmp_path, REWRITES["another-summation-order"])
    only = ["logits", "train", "forward", "backward", "float16", "values"]
    assert not_passed(kernelgen.check(project, only=only, seed=seed)) == {}


# Each with a check whose bound once collapsed for it, at seed 0.
COLLAPSED = {
    "apertus": "float16",  # a sum lands beside a jump in xIELU's slope
    "deepseek_v2": "values",  # a norm's gradient is zero, as the next norm undoes its scale
    "bert": "values",  # saturated attention gives the keys no gradient
    "gemma4_unified_text": "float16",  # and nor does a lone key
}
TEN_TYPES = [*COLLAPSED, "llama4_text", "llama", "qwen3", "olmo2", "gpt2", "bart"]


@pytest.mark.parametrize("model, check", COLLAPSED.items())
def test_a_gradient_that_cancels_or_jumps_raises_no_alarm(model, check, tmp_path):
    root = kernelgen.new("decoder-layer", model=model, out=tmp_path).root
    assert not_passed(kernelgen.check(root, only=[check])) == {}


@pytest.mark.slow
@pytest.mark.parametrize("model", TEN_TYPES)
def test_the_decoder_layer_passes_with_ten_seeds(model, tmp_path):
    root = kernelgen.new("decoder-layer", model=model, out=tmp_path).root
    for seed in range(10):
        report = kernelgen.check(root, only=["model", "layer"], seed=seed)
        assert report.ok, (seed, report.with_status("failed"))


@pytest.mark.parametrize(
    ("model", "status"),
    [
        ("llama4_text", "passed"),  # its router extends nn.Linear
        ("laguna", "passed"),  # PEFT can't reload its adapter
        ("mamba2", "passed"),  # PEFT refuses its out_proj
        ("zamba", "skipped"),  # its layers share weights, which a merge changes for all
    ],
)
def test_pefts_own_faults_arent_blamed_on_the_package(model, status, tmp_path):
    root = kernelgen.new("decoder-layer", model=model, out=tmp_path).root
    assert kernelgen.check(root, only=["lora"]).checks[0].status == status


def test_aot_eagers_own_fault_in_mambas_backward_isnt_blamed_on_the_package(tmp_path):
    root = kernelgen.new("moe-experts", model="nemotron_h", out=tmp_path).root
    report = kernelgen.check(root, only=["compile", "routing"])  # the first block has no experts
    assert [result.status for result in report.checks] == ["passed"] * 2, report


def test_a_width_that_is_refused_by_name_passes(rmsnorm_project, tmp_path):
    refusal = 'if width % 8:\n        raise ValueError(f"{width} is no multiple of 8")\n    @'
    edit = ("_support/runtime.py", "if not 0 < width", refusal)
    (result,) = kernelgen.check(edited(rmsnorm_project, tmp_path, [edit]), only=["widths"]).checks
    assert result.status == "passed" and "Refused by name: 1, 7, 4097." in result.detail


def test_a_layer_that_disclaims_backward_is_spared_it(rmsnorm_project, tmp_path):
    edits = [
        ("layers.py", "has_backward = True", "has_backward = False"),
        ("rms_norm/__init__.py", "run = _RMSNorm.apply if …", "run = _rms_norm_forward"),
    ]
    report = kernelgen.check(edited(rmsnorm_project, tmp_path, edits), only=["train", "backward"])
    # Its Layout still runs the kernel in train(), where the gradient is needed.
    assert [(c.name, c.status) for c in report.checks] == [
        ("train", "failed"),
        ("backward", "skipped"),
    ]
