"""Packages of the moe-experts recipe in real models, and what `check` catches in them."""

import shutil
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
from checks.faults import edited
from peft import LoraConfig, get_peft_model
from training.tiny_models import TOKENS, Case, assert_close, logits, write_checkpoint
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import kernelgen
from kernelgen.checks.harness import ranks, sharding
from kernelgen.checks.runner import check_here
from kernelgen.compare.interpreter import Interpreter
from kernelgen.compare.whole_model import OUTPUT
from kernelgen.core.errors import Refused, UsageError
from kernelgen.loading.package import open_package
from kernelgen.model import build_twin, resolve_model

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.xdist_group("experts"),
    pytest.mark.filterwarnings("ignore:Running PyTorch code"),
]
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


def write_case(root, model_type, **changes):
    changes |= {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
    write_checkpoint(root / "model", model_type, **changes)
    return with_package(root)


def with_package(root):
    kernelgen.build(kernelgen.new("moe-experts", model=root / "model", out=root / "project").root)
    return Case(root / "model", root / "project")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its first layer is dense."""
    sizes = {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]}
    return write_case(tmp_path_factory.mktemp("qwen"), "qwen3_moe", norm_topk_prob=True, **sizes)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", num_local_experts=4)


@pytest.fixture(scope="module")
def gemma4(tmp_path_factory):
    """Its decoder layer holds the experts itself, beside a dense MLP."""
    root = tmp_path_factory.mktemp("gemma4")
    sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    plain = {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
    write_checkpoint(root / "model", "gemma4_text", enable_moe_block=True, **sizes, **plain)
    return with_package(root)


@contextmanager
def launches():
    names, interpreter = [], Interpreter()
    with interpreter.installed():
        yield names
    names += [launch.name for launch in interpreter.launches]


def step(model):
    output = model.train()(TOKENS, labels=TOKENS, output_router_logits=True)
    output.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return output.loss, output.aux_loss, output.router_logits, grads


@interpreted
@pytest.mark.parametrize(
    ("name", "changes"),
    [("qwen", {}), ("qwen", {"norm_topk_prob": False, "hidden_act": "gelu"}), ("gpt_oss", {})],
)
def test_a_training_step_with_the_auxiliary_loss(name, changes, request):
    case = request.getfixturevalue(name)
    with launches() as ran:
        found = step(case.with_kernels(**changes))
    assert_close(found, step(case.stock(**changes)))
    assert {"route_forward", "route_backward", "multiply_rows", "sum_outer_products"} <= set(ran)


@interpreted
def test_a_token_takes_three_launches_and_dense_layers_stay(qwen):
    model = qwen.with_kernels()
    with launches() as ran:
        assert_close(logits(model, TOKENS[:1, :1]), logits(qwen.stock(), TOKENS[:1, :1]))
    assert ran == ["route_forward", "stream_up", "stream_down"]
    assert type(model.model.layers[0].mlp).__name__ == "Qwen3MoeMLP"


@interpreted
def test_experts_that_the_decoder_layer_holds(gemma4):
    with launches() as ran:
        found = logits(gemma4.with_kernels())
    assert_close(found, logits(gemma4.stock()))
    assert "multiply_rows" in ran


@interpreted
def test_experts_in_a_block_that_the_loader_cannot_patch(tmp_path):
    """Nemotron-H builds its blocks from a dict. Its experts have no gate."""
    build_twin(resolve_model("nemotron_h")).model.save_pretrained(tmp_path / "model")
    case, tokens = with_package(tmp_path), TOKENS % 100
    with launches() as ran:
        found = logits(case.with_kernels(), tokens)
    assert {"route_forward", "multiply_rows"} <= set(ran)
    assert_close(found, logits(case.stock(), tokens))


@interpreted
def test_a_derived_gate_takes_its_limit_from_the_config(tmp_path):
    build_twin(resolve_model("hy_v4")).model.save_pretrained(tmp_path / "model")
    case, tokens = with_package(tmp_path), TOKENS % 100
    assert "clamp" in next(case.project.glob("torch-ext/*/*_gate/reference.py")).read_text()
    with launches() as ran:
        found = logits(case.with_kernels(swiglu_limit=0.25), tokens)
    assert "multiply_rows" in ran
    assert_close(found, logits(case.stock(swiglu_limit=0.25), tokens))
    assert not torch.allclose(found, logits(case.stock(), tokens), atol=1e-2)


@interpreted
def test_an_activation_with_no_kernel_runs_the_stock_code(qwen):
    for name in [name for name in sys.modules if name.endswith("._support.runtime")]:
        sys.modules[name]._warned.clear()  # an earlier test may have loaded the same package
    with warnings.catch_warnings(record=True, action="always") as warned:
        found = logits(qwen.with_kernels(hidden_act="mish"))
    assert_close(found, logits(qwen.stock(hidden_act="mish")))
    assert any("no kernel for these experts' gate" in str(w.message) for w in warned)


@interpreted
@pytest.mark.parametrize("on_experts", [True, False])
def test_only_a_lora_on_the_experts_brings_the_stock_code(qwen, on_experts):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["experts.gate_up_proj", "experts.down_proj"] if on_experts else None
        settings = {"target_modules": ["q_proj"], "target_parameters": targets}
        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **settings))

    with launches() as ran:
        found = step(adapted(qwen.with_kernels()))
    assert_close(found, step(adapted(qwen.stock())))
    assert ("multiply_rows" in ran) != on_experts
    assert "sum_outer_products" not in ran


@interpreted
def test_offloaded_experts_run_the_stock_code(qwen, tmp_path):
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    model = qwen.with_kernels(device_map=places, offload_folder=tmp_path)
    with launches() as ran:
        assert_close(logits(model), logits(qwen.stock()))
    assert "multiply_rows" not in ran


def test_the_fp8_quantiser_puts_its_own_experts_in_the_block(qwen):
    model = qwen.with_kernels()
    replace_with_fp8_linear(model, [], FineGrainedFP8Config(weight_block_size=(16, 16)))
    block = model.model.layers[1].mlp
    assert (type(block).__name__, type(block.experts).__name__) == (
        "Qwen3MoeSparseMoeBlock",
        "FP8Experts",
    )


@interpreted
def test_an_implementation_that_is_asked_for_by_name_runs(qwen, monkeypatch):
    model = qwen.with_kernels()
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "mine", ALL_EXPERTS_FUNCTIONS["batched_mm"])
    model.set_experts_implementation("mine")
    with launches() as ran:
        assert_close(logits(model), logits(qwen.stock()))
    assert ran == ["route_forward"]


def test_expert_parallelism_over_two_ranks(qwen, tmp_path):
    stock, sizes = qwen.stock(), {"tp_size": 2, "ep_size": 2}
    runs = []
    for name, package in (("stock", None), ("kernel", open_package(qwen.project))):
        (tmp_path / name).mkdir()
        where = type(stock), qwen.checkpoint, package
        runs.append(ranks.ShardedRun(*where, sizes, {"input_ids": TOKENS}, True, tmp_path / name))
    wanted, found = sharding._launch(runs)
    assert not isinstance(found, str), found
    assert_close(found.inference[OUTPUT], logits(stock))
    assert_close(found.training, wanted.training)
    assert found.launches > 10 and found.share == wanted.share


def checked(project, case, *names):
    return check_here(open_package(project), resolve_model(case.checkpoint), only=names)


# The stock block itself refuses some of the inputs of `strides`.
@pytest.mark.parametrize("check", ["compile", "strides"])
def test_the_package_passes(qwen, check):
    (result,) = checked(qwen.project, qwen, check)
    assert result.status == "passed", result.detail


def test_a_copy_of_a_package_that_is_loaded_already_is_checked(qwen, tmp_path):
    """Sibling model types get the same package, and the loader keeps the first that it saw."""
    qwen.with_kernels()
    (result,) = checked(shutil.copytree(qwen.project, tmp_path / "copy"), qwen, "standalone")
    assert result.status == "passed", result.detail


def test_every_routing_is_tried_though_the_models_own_loop_refuses_absent_slots(gpt_oss):
    (result,) = checked(gpt_oss.project, gpt_oss, "routing")
    assert result.status == "passed" and "Left out" not in result.detail, result.detail


@pytest.mark.parametrize(
    ("edit", "check", "says"),
    [
        (
            ("experts/sort_kernel.py", "(expert < EXPERTS)", "(expert <= EXPERTS)"),
            "routing",
            "absent",
        ),
        (
            ("router/kernel.py", "rank(merit, exists)", "rank(-merit, exists)"),
            "forward",
            "is off by",
        ),
    ],
)
@interpreted
def test_check_finds_a_planted_fault(qwen, tmp_path, edit, check, says):
    project = edited(qwen.project, tmp_path, [edit])
    kernelgen.build(project)
    (result,) = checked(project, qwen, check)
    assert result.status == "failed"
    assert says in result.detail
    assert check != "routing" or "outside its tensor" in result.detail


@pytest.mark.parametrize(
    ("model", "options", "error", "says"),
    [
        ("llama", {}, Refused, "mixture of experts"),
        ("ergo", {}, Refused, "norms each expert's output"),
        ("mixtral", {"stateless": True}, UsageError, "needs a Layout"),
    ],
)
def test_what_does_not_fit_is_refused(model, options, error, says, tmp_path):
    with pytest.raises(error, match=says):
        kernelgen.new("moe-experts", model=model, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen", "gpt_oss"])
def test_every_check_passes(name, request, tmp_path):
    project = shutil.copytree(request.getfixturevalue(name).project, tmp_path / "project")
    assert not kernelgen.check(project, with_=["lora", "offload", "fsdp"]).with_status("failed")
