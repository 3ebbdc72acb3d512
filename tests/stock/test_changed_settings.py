"""A kernel heeds the settings, the children and the choices that a model has at each call."""

import copy
import gc

import pytest
import torch
from accuracy import DEVICE
from stock_cases import (
    RECIPES,
    assert_as_stock,
    decoded,
    launches,
    load,
    results,
    shallow_copy,
    trained,
    write_case,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from training.tiny_models import TOKENS, Case

import kernelgen
from kernelgen.model import build_twin, resolve_model

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Running PyTorch code"),
]


def setting(path, value):
    def change(layer):
        owner, _, name = path.rpartition(".")
        for part in owner.split("."):
            layer = getattr(layer, part)
        setattr(layer, name, value)

    return change


def hook(path):
    return lambda layer: layer.get_submodule(path).register_forward_hook(
        lambda _, __, y: y.flip(-1)
    )


def new_bias(layer):
    layer.input_layernorm.bias = nn.Parameter(torch.ones(32, device=DEVICE))


CLIP, K_EPS = (
    setting("self_attn.config.clip_qkv", 0.1),
    setting("self_attn.k_norm.variance_epsilon", 9.0),
)
EPS, TANH = (
    setting("post_attention_layernorm.variance_epsilon", 9.0),
    setting("mlp.act_fn", nn.Tanh()),
)
CHANGES = {
    "layer, clip": ("decoder-layer", "olmo", CLIP),
    "layer, k's eps": ("decoder-layer", None, K_EPS),
    "layer, the activation's function": (
        "decoder-layer",
        "starcoder2",
        setting("mlp.act.act", torch.tanh),
    ),
    "layer, a new bias": ("decoder-layer", "starcoder2", new_bias),
    "attention, clip": ("attention", "olmo", CLIP),
    "attention, k's eps": ("attention", None, K_EPS),
    "attention, hook": ("attention", None, hook("self_attn.q_norm")),
    "attention, no norm": ("attention", None, setting("self_attn.q_norm", nn.Identity())),
    "norm, eps": ("rmsnorm", None, EPS),
    "fusion, eps": ("norm-mlp", None, EPS),
    **{f"{r}, activation": (r, None, TANH) for r in ("gated-mlp", "stateless-mlp", "derived-mlp")},
    **{f"{r}, hook": (r, None, hook("mlp.act_fn")) for r in ("gated-mlp", "stateless-mlp")},
    "experts, hook": ("moe-experts", None, hook("mlp.experts.act_fn")),
    "experts, activation": ("moe-experts", None, setting("mlp.experts.act_fn", nn.Tanh())),
    "experts, own gate": (
        "moe-experts",
        None,
        setting("mlp.experts._apply_gate", lambda x: x[:, :16]),
    ),
    "router": ("moe-experts", None, setting("mlp.gate.norm_topk_prob", True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_loading_counts(written, name):
    recipe, model_type, change = CHANGES[name]
    models = load(written(recipe, model_type))
    before = decoded(models[0])
    for model in models:
        change(model.model.layers[0])
    assert (assert_as_stock(models)[0] - before).abs().max() > 2e-3


def test_a_limit_that_the_experts_gate_reads_counts(tmp_path):
    build_twin(resolve_model("gpt_oss")).model.save_pretrained(tmp_path / "model")
    kernelgen.new("moe-experts", model=tmp_path / "model", out=tmp_path / "project")
    models = load(Case(tmp_path / "model", tmp_path / "project"))

    def logits(model):
        return model(TOKENS.to(DEVICE) % 100).logits

    before = assert_as_stock(models, logits)
    for model in models:
        model.model.layers[0].mlp.experts.limit = 0.01
    assert (assert_as_stock(models, logits) - before).abs().max() > 2e-3


def test_a_dropout_module_has_its_own_mode(tmp_path):
    build_twin(resolve_model("t5gemma")).model.save_pretrained(tmp_path / "model")
    where = {"model": tmp_path / "model", "out": tmp_path / "project"}
    kernelgen.new("gated-mlp", keep_projections=True, **where)
    options = {"kernel": where["out"]}, {"use_kernels": False}
    models = [kernelgen.from_pretrained(where["model"], **o).to(DEVICE) for o in options]

    def logits(model):
        torch.manual_seed(0)
        return model(TOKENS.to(DEVICE) % 100, decoder_input_ids=TOKENS.to(DEVICE) % 100).logits

    before = assert_as_stock(models, logits)
    for model in models:
        dropout = model.model.encoder.layers[0].mlp.dropout.train()
        dropout.p = 0.5
    assert (assert_as_stock(models, logits) - before).abs().max() > 2e-3


@pytest.mark.parametrize("chosen", ["eager", "batched_mm", "grouped_mm"])
def test_a_chosen_implementation_of_experts_runs(written, chosen):
    models = load(written("moe-experts"), experts_implementation=chosen)
    with launches() as ran:
        assert_as_stock(models)
    assert {"route_forward", "route_backward"} == set(ran)
    models[0].set_experts_implementation("auto")
    with launches() as ran:
        results(models[0])
    assert {"stream_up", "multiply_rows"} <= set(ran)


def test_a_chosen_back_end_of_sdpa_runs_for_one_token_too(written):
    models = load(written("decoder-layer"))
    with launches() as usual:
        decoded(models[0])
    with sdpa_kernel(SDPBackend.MATH), launches() as chosen:
        assert_as_stock(models, decoded)
    assert "attend_span" in usual and "attend_span" not in chosen and "project_row" in chosen


@pytest.mark.parametrize(
    "recipe", ["decoder-layer", "kept-mlp", "derived-norm", "moe-experts", "fused-loss"]
)
def test_a_layout_that_keeps_the_weights_keeps_the_name_of_the_class(written, recipe):
    ours, theirs = (
        {path: type(module).__name__ for path, module in model.named_modules()}
        for model in load(written(recipe))
    )
    assert ours.items() >= theirs.items()


@pytest.mark.parametrize("how", ["copy", "replica"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_shallow_copy_runs_its_own_weights(written, recipe, how):
    models = load(written(recipe))
    before = decoded(models[0])
    copies = [shallow_copy(model, how) for model in models]
    assert (assert_as_stock(copies, decoded) - before).abs().max() > 0.01
    tokens = TOKENS.to(DEVICE)
    assert_as_stock(
        [shallow_copy(model.train(), how) for model in models],
        lambda model: (torch.manual_seed(0), model(tokens, labels=tokens).loss)[1],
    )
    torch.testing.assert_close(decoded(models[0]), before)


def test_a_fusion_of_a_norm_that_has_its_own_kernel_can_be_copied(tmp_path):
    case = write_case(tmp_path, "rmsnorm", "qwen3")
    RECIPES["norm-mlp"](out=case.project)
    model, stock = load(case)
    gc.collect()  # the norm's own Layout, which the fusion has replaced
    assert_as_stock([copy.deepcopy(model), stock], decoded)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_layer_notices_changes_to_its_experts(model_type, tmp_path):
    case = write_case(tmp_path, "moe-experts", model_type)
    RECIPES["decoder-layer"](out=case.project)
    models = load(case)
    for run in (decoded, trained):
        assert_as_stock(models, run)
    before = decoded(models[0])
    for model in models:
        model.model.layers[0].mlp.experts.down_proj.data.neg_()
        model.model.layers[1].mlp.experts.register_forward_hook(lambda *call: 2 * call[-1])
    assert (assert_as_stock(models, decoded) - before).abs().max() > 0.01
