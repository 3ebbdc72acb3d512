"""What the fused-loss recipe finds and refuses, what `check` catches, and `optimize --train`."""

import shutil

import pytest
import torch
from loss_case import counting, gradients, write_loss_case
from tiny_models import TOKENS, assert_close, write_checkpoint
from transformers import BambaConfig, BartConfig
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.utils.output_capturing import OutputRecorder

import kernelgen
from kernelgen.checks.runner import check_here
from kernelgen.core.errors import Refused, UsageError
from kernelgen.core.project import open_project
from kernelgen.loading.package import open_package
from kernelgen.model import build_twin, resolve_model
from kernelgen.plan.probing import NoMatch
from kernelgen.recipes.loss.match import Loss, match_loss

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:Running PyTorch code")]


def step(model, **options):
    output = model.train()(TOKENS, labels=TOKENS, **options)
    output.loss.backward()
    return output.loss, output.logits, gradients(model)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gemma2", Loss(bias=False, scale=1, cap=30)),
        ("cohere", Loss(bias=False, scale=0.0625, cap=None)),
        ("phi", Loss(bias=True, scale=1, cap=None)),
    ],
)
def test_the_steps_after_the_head_are_found(model_type, expected):
    assert match_loss(build_twin(resolve_model(model_type))) == expected


def test_a_bias_that_is_added_after_the_head_is_found(tmp_path):
    BartConfig(architectures=["BartForConditionalGeneration"]).save_pretrained(tmp_path / "bart")
    project = kernelgen.new("fused-loss", model=tmp_path / "bart", out=tmp_path / "out").root
    assert "fuses the head (with a bias)" in (project / "CARD.md").read_text()
    assert kernelgen.check(project, only=["loss"]).with_status("passed")


@pytest.mark.slow
def test_a_model_that_builds_layers_in_its_first_call_is_checked(tmp_path):
    project = kernelgen.new("fused-loss", model="big_bird", out=tmp_path).root
    assert [c.name for c in kernelgen.check(project, only=["loss"]).with_status("passed")] == [
        "loss"
    ]


def test_a_model_that_does_more_with_its_logits_is_refused(tmp_path):
    BambaConfig(z_loss_coefficient=0.1, attn_layer_indices=[1]).save_pretrained(tmp_path / "bamba")
    with pytest.raises(Refused, match="does more to its logits"):
        kernelgen.new("fused-loss", model=tmp_path / "bamba", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_whose_twin_cannot_train_is_refused():
    with pytest.raises(NoMatch, match=r"fails a training step.*axial_pos_shape"):
        match_loss(build_twin(resolve_model("reformer")))


def test_options_for_other_recipes_are_refused(tmp_path):
    with pytest.raises(UsageError, match="finds the model's head itself"):
        kernelgen.new("fused-loss", stateless=True, out=tmp_path)


def test_the_experts_auxiliary_loss_is_kept(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    case = write_loss_case(tmp_path, "qwen3_moe", router_aux_loss_coef=0.5, **sizes)
    model, stock = case.with_kernels(), case.stock()
    with counting(model) as calls:
        found, expected = (step(m, output_router_logits=True) for m in (model, stock))
    assert calls
    assert_close(found, expected)
    assert found[0] > stock(TOKENS, labels=TOKENS).loss + 0.1


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    return write_loss_case(tmp_path_factory.mktemp("capped"), "gemma2", final_logit_softcapping=2.0)


def test_a_model_that_records_several_classes_of_layer_loads(capped, monkeypatch):
    recorder = OutputRecorder((gemma2.Gemma2DecoderLayer, torch.nn.Identity))  # as Inkling2Loop's
    monkeypatch.setitem(gemma2.Gemma2Model._can_record_outputs, "hidden_states", recorder)
    assert len(capped.with_kernels()(TOKENS, output_hidden_states=True).hidden_states) == 3


# A negative cap is no step that the fused loss knows, so the logits are computed after all.
@pytest.mark.parametrize(("cap", "fused"), [(0.5, True), (None, True), (-2.0, False)])
def test_the_package_follows_a_config_that_it_was_not_written_for(capped, cap, fused):
    options = {"final_logit_softcapping": cap}
    model = capped.with_kernels(**options)
    with counting(model) as calls:
        assert_close(step(model), step(capped.stock(**options)))
    assert len(calls) == fused


@pytest.mark.parametrize(
    ("file", "old", "new", "check", "says"),
    [
        ("layers.py", "scale, cap)", "scale, None)", "loss", "is off by"),
        ("loss/kernel.py", "tl.load(dloss_ptr) * FACTOR", "FACTOR", "loss", "gradient of"),
        ("loss/hooks.py", "loss.enabled = True", "loss.enabled = False", "loss", "saves nothing"),
        ("loss/kernel.py", "col < VOCABULARY", "col <= VOCABULARY", "loss-sizes", "is off by"),
    ],
)
def test_check_finds_a_planted_fault(capped, tmp_path, file, old, new, check, says):
    project = shutil.copytree(capped.project, tmp_path / "project")
    (path,) = project.glob(f"torch-ext/*/{file}")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    kernelgen.build(project)
    (result,) = check_here(open_package(project), resolve_model(capped.checkpoint), only=[check])
    assert result.status == "failed"
    assert says in result.detail


@pytest.mark.slow
def test_optimize_adds_the_loss_for_training(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    result = kernelgen.optimize(checkpoint, out=tmp_path / "out", train=True)
    assert open_project(result.root).kernels[-1].recipe == "fused-loss"
    assert result.report.ok
    passed = {check.name: check.detail for check in result.report.with_status("passed")}
    assert "4 kinds of step" in passed["loss"]
    assert "cross_entropy_columns" in passed["gpu-targets"]
