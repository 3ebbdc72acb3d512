"""Whatever a kernel stands in for is called once it isn't the stock one."""

import functools
import pkgutil
import sys
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from accuracy import DEVICE
from stock_cases import assert_as_stock, decoded, launches, load, results, write_case
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from training.tiny_models import TOKENS, Case, assert_close, write_checkpoint
from transformers import AttentionInterface
from transformers.activations import ACT2FN
from transformers.integrations.moe import ExpertsInterface
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.qwen3 import modeling_qwen3

import kernelgen
from kernelgen.model import build_twin, resolve_model

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Running PyTorch code"),
]

QWEN = "transformers.models.qwen3.modeling_qwen3"
MOE = "transformers.models.qwen3_moe.modeling_qwen3_moe"
NORM = [f"{QWEN}:Qwen3RMSNorm.forward", "torch:rsqrt", "torch:Tensor.pow"]
LINEAR = ["torch.nn:Linear.forward", "torch.nn:functional.linear"]
SILU = ["transformers.activations:SiLUActivation.forward", "torch.nn:functional.silu"]
MLP = [f"{QWEN}:Qwen3MLP.forward", *SILU, *LINEAR]
ROTARY = [f"{QWEN}:apply_rotary_pos_emb", f"{QWEN}:rotate_half"]
ATTENTION = [
    f"{QWEN}:Qwen3Attention.forward",
    *ROTARY,
    "torch.nn:functional.scaled_dot_product_attention",
]
REPLACED = {
    "decoder-layer": [f"{QWEN}:Qwen3DecoderLayer.forward", *NORM, *MLP, *ATTENTION],
    "rmsnorm": NORM,
    "stateless-norm": NORM,
    "layernorm": ["torch.nn:LayerNorm.forward", "torch.nn:functional.layer_norm"],
    "gated-mlp": MLP,
    "kept-mlp": MLP[:2],
    "stateless-mlp": MLP[:3],
    "attention": [*ATTENTION, NORM[0], LINEAR[1]],
    "rope": ROTARY,
    "norm-mlp": [*NORM, *MLP],
    "derived-chain": NORM[:2],
    "derived-mlp": MLP[:3],
    "derived-norm": NORM,
    "fused-loss": [
        *LINEAR,
        "torch.nn:functional.cross_entropy",
        "transformers.loss.loss_utils:fixed_cross_entropy",
    ],
    "moe-experts": [
        f"{MOE}:Qwen3MoeExperts.forward",
        f"{MOE}:Qwen3MoeExperts._apply_gate",
        f"{MOE}:Qwen3MoeTopKRouter.forward",
        f"{MOE}:Qwen3MoeSparseMoeBlock.forward",
        "transformers.integrations.moe:grouped_mm_experts_forward",
        *SILU,
    ],
}


def changed(result):
    """Each floating-point tensor is bent, which no norm undoes."""
    if isinstance(result, tuple):
        return tuple(map(changed, result))
    if result is None or not result.is_floating_point():
        return result
    return 1.3 * result + 0.2 * result.sin()


def disguised(function):
    return functools.wraps(function)(lambda *args, **kwargs: changed(function(*args, **kwargs)))


@contextmanager
def replacing(target):
    owner, name = target.rsplit("." if "." in target.partition(":")[2] else ":", 1)
    owner = pkgutil.resolve_name(owner)
    with patch.object(owner, name, disguised(getattr(owner, name))):
        yield


def assert_differs(before, after):
    assert max((a - b).abs().max() for a, b in zip(before, after, strict=True)) > 2e-3


@pytest.mark.parametrize(
    ("recipe", "target"), [(recipe, t) for recipe, targets in REPLACED.items() for t in targets]
)
def test_a_replaced_function_runs_whether_it_came_before_or_after_loading(written, recipe, target):
    earlier, stock = load(written(recipe))
    with launches() as usual:
        before = results(earlier)
    with replacing(target):
        later, _ = load(written(recipe))
        assert_differs(before, assert_as_stock((earlier, stock)))
        assert_as_stock((later, stock))
    with launches() as again:
        assert_close(results(earlier), before)
    assert_close(results(later), before)
    assert usual and sorted(again) == sorted(usual)


@pytest.mark.parametrize(
    ("recipe", "table", "key"),
    [
        ("decoder-layer", AttentionInterface._global_mapping, "sdpa"),
        ("moe-experts", ExpertsInterface._global_mapping, "auto"),
        ("fused-loss", LOSS_MAPPING, "ForCausalLM"),
    ],
    ids=["attention", "experts", "loss"],
)
def test_a_replaced_entry_of_a_table_runs(written, recipe, table, key):
    models = load(written(recipe))
    before = results(models[0])
    with patch.dict(table, {key: disguised(table[key])}):
        assert_differs(before, assert_as_stock(models))


def test_a_replaced_activation_runs_where_the_forward_looks_it_up(tmp_path):
    build_twin(resolve_model("qwen3_next")).model.save_pretrained(tmp_path / "model")
    where = {"model": tmp_path / "model", "out": tmp_path / "project"}
    kernelgen.new("gated-norm", replaces="Qwen3NextRMSNormGated", **where)
    models = load(Case(*where.values()))

    def logits(model):
        return model(TOKENS.to(DEVICE) % 100).logits

    with launches() as ran:
        before = assert_as_stock(models, logits)
    assert ran
    with replacing(SILU[1]):
        assert_differs([before], [assert_as_stock(models, logits)])
    entry = type(ACT2FN["silu"])  # `patch.dict` would put back instances in place of the classes
    try:
        ACT2FN["silu"] = torch.nn.Tanh
        assert_differs([before], [assert_as_stock(models, logits)])
    finally:
        ACT2FN["silu"] = entry


@pytest.mark.parametrize(
    "replacement",
    [
        (modeling_qwen3.Qwen3MLP, "forward", torch.no_grad()(modeling_qwen3.Qwen3MLP.forward)),
        (modeling_qwen3.Qwen3MLP, "forward", torch.nn.Tanh.forward),
        (F, "silu", F.gelu),
    ],
    ids=["torch's wrapper", "another class's", "another of torch's"],
)
def test_a_librarys_function_in_another_ones_place_runs(written, replacement):
    models = load(written("decoder-layer"))
    before = results(models[0])
    with patch.object(*replacement):
        assert_differs(before, assert_as_stock(models))


def test_a_replaced_method_of_the_layouts_own_class_runs(written):
    models = load(written("rmsnorm"))
    before = decoded(models[0])
    ours, theirs = (type(model.model.norm) for model in models)
    with patch.object(ours, "forward", disguised(ours.forward)):
        found = decoded(models[0])
    assert_differs([before], [found])
    with patch.object(theirs, "forward", disguised(theirs.forward)):
        assert_close(found, decoded(models[1]))


@pytest.mark.parametrize("recipe", ["rmsnorm", "norm-mlp"])
def test_the_class_of_a_sibling_model_counts_there(written, recipe, tmp_path):
    models = load(Case(write_checkpoint(tmp_path, "llama"), written(recipe).project))
    with launches() as ran:
        before = assert_as_stock(models)
    assert ran
    with replacing("transformers.models.llama.modeling_llama:LlamaRMSNorm.forward"):
        assert_differs(before, assert_as_stock(models))


def test_a_function_that_was_replaced_only_while_the_package_was_imported_is_forgotten(tmp_path):
    case = write_case(tmp_path, "attention", "llama")
    with replacing("transformers.models.llama.modeling_llama:eager_attention_forward"):
        models = load(case, attn_implementation="eager")
    assert_as_stock(models)


@pytest.mark.parametrize("recipe", ["decoder-layer", "rmsnorm", "moe-experts"])
def test_a_torch_function_mode_sees_the_stock_calls(written, recipe):
    class Changing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return changed(result) if func in (F.silu, torch.rsqrt) else result

    models = load(written(recipe))
    with torch.device(DEVICE), launches() as ran:  # this mode changes no result
        before = decoded(models[0])
    assert ran
    with Changing():
        assert_differs([before], [assert_as_stock(models, decoded)])


@pytest.mark.parametrize("target", [MLP[0], LINEAR[1], ROTARY[1]])
def test_a_compiled_model_notices_too(written, target):
    model, stock = load(written("decoder-layer"))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)

    @torch.no_grad()
    def logits(model):
        return model(TOKENS.to(DEVICE), use_cache=False).logits

    before = assert_as_stock((compiled, stock), logits)
    with replacing(target):
        assert_differs([before], [assert_as_stock((compiled, stock), logits)])


def test_there_is_one_warning_which_names_the_function(written):
    model, _ = load(written("decoder-layer"))
    package = type(model.model.layers[0]).__module__.rpartition(".")[0]
    sys.modules[f"{package}._support.runtime"]._warned.clear()
    with replacing(MLP[0]), warnings.catch_warnings(record=True, action="always") as caught:
        results(model)
    assert ["Qwen3MLP.forward has been replaced" in str(w.message) for w in caught] == [True]
