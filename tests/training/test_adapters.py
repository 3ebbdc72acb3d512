import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, assert_close, logits

import kernelgen
from kernelgen.core.errors import Refused, UsageError

pytestmark = pytest.mark.thorough


def trained(model, folder, kind=peft.LoraConfig, **options):
    """`model` with an adapter of random values, which is saved to `folder`."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, kind(**options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


UNEVEN = {"rank_pattern": {"up_proj": 2, "k_proj": 3}, "alpha_pattern": {"gate_proj": 5}}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fused", {"target_modules": "all-linear", "modules_to_save": ["lm_head"], **UNEVEN}),
        ("fused", {"target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]}),
        ("kept", {"target_modules": ["gate_proj", "embed_tokens"]}),
        ("replaced", {"target_modules": "all-linear", "use_rslora": True, **UNEVEN}),
        ("replaced", {"target_modules": "all-linear", "use_dora": True, **UNEVEN}),
        ("biased", {"target_modules": ["q_proj", "v_proj", "down_proj"], "lora_bias": True}),
        ("chain", {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_a_stock_models_adapter_gives_the_same_logits(cases, tmp_path, name, options):
    case = cases(name)
    expected = logits(trained(case.stock(), tmp_path, **options))
    assert (expected - logits(case.stock())).abs().max() > 0.05
    assert_close(logits(case.from_pretrained(adapter=tmp_path)), expected)


def test_a_moved_adapter_trains_on_and_saves_and_merges(cases, tmp_path):
    case = cases("fused")
    expected = logits(trained(case.stock(), tmp_path / "a", target_modules="all-linear", **UNEVEN))
    case.from_pretrained(adapter=tmp_path / "a").save_pretrained(tmp_path / "b")
    again = case.from_pretrained(adapter=tmp_path / "b")

    again.set_requires_grad("default")
    again(TOKENS[:1], labels=TOKENS[:1]).loss.backward()
    learning = {name for name, p in again.named_parameters() if p.grad is not None}
    assert learning == {name for name, _ in again.named_parameters() if "lora_" in name}

    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(logits(case.stock(tmp_path / "merged")), expected)


def test_kept_projections_take_the_usual_targets(cases, tmp_path):
    case = cases("kept")
    targets = ["gate_proj", "up_proj", "down_proj"]
    expected = trained(case.stock(), tmp_path, target_modules=targets)
    assert_close(
        logits(trained(case.with_kernels(), tmp_path, target_modules=targets)), logits(expected)
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target_modules": ["up_proj"], "use_dora": True}, "DoRA leaves out .*gate_proj"),
        ({"target_modules": ["up_proj"], "init_lora_weights": "pissa"}, "changes the base"),
        ({"target_modules": ["up_proj"], "layer_replication": [[0, 2]]}, "layer_replication"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, "it replaces .*mlp"),
        (
            {"target_modules": ["q_proj"], "modules_to_save": ["post_attention_layernorm"]},
            "it replaces .*post_attention_layernorm.weight",
        ),
        ({"kind": peft.LoHaConfig, "target_modules": ["up_proj"]}, "LOHA and not LoRA"),
    ],
)
def test_an_adapter_that_cannot_move_whole_is_refused(cases, tmp_path, options, reason):
    trained(cases("fused").stock(), tmp_path, **options)
    with pytest.raises(Refused, match=reason):
        cases("fused").from_pretrained(adapter=tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": peft.LoHaConfig, "target_modules": ["q_proj"]},
        {"kind": peft.PromptTuningConfig, "num_virtual_tokens": 2, "task_type": "CAUSAL_LM"},
    ],
)
def test_any_method_loads_where_nothing_moved(cases, tmp_path, options):
    expected = logits(trained(cases("fused").stock(), tmp_path, **options))
    assert_close(logits(cases("fused").from_pretrained(adapter=tmp_path)), expected)


@pytest.mark.parametrize("layer", ["self_attn.q_proj", "mlp.up_proj"])
@pytest.mark.parametrize("fault", ["stray", "lost"])
def test_no_tensor_is_dropped_or_left_random(cases, tmp_path, layer, fault):
    trained(cases("fused").stock(), tmp_path, target_modules="all-linear")
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    key = f"base_model.model.model.layers.1.{layer}.lora_B.weight"
    if fault == "stray":
        tensors[key.replace("layers.1", "layers.7")] = tensors[key].clone()
    else:
        del tensors[key]
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(Refused, match="doesn't fit"):
        cases("fused").from_pretrained(adapter=tmp_path)


def test_an_adapter_inside_the_checkpoint_is_not_half_loaded(cases, tmp_path):
    case = cases("fused")
    shutil.copytree(case.checkpoint, tmp_path, dirs_exist_ok=True)
    trained(case.stock(), tmp_path, target_modules=["q_proj", "up_proj"])
    with pytest.raises(Refused, match="adapter="):
        kernelgen.from_pretrained(tmp_path, case.project)


def test_a_folder_without_an_adapter_is_named(cases, tmp_path):
    with pytest.raises(UsageError, match=r"no adapter_config\.json"):
        cases("fused").from_pretrained(adapter=tmp_path / "typo")
