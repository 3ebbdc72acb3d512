"""After a load through the card's own snippet, the process is as it was."""

import copy
import logging

import peft
import pytest
from fixtures import released_project
from kernels import Mode
from tiny_models import TOKENS, Case, assert_close, card_config, launches, logits, write_checkpoint
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    KernelConfig,
    conversion_mapping,
    modeling_utils,
)
from transformers.core_model_loading import WeightRenaming
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3PreTrainedModel,
    Qwen3RMSNorm,
)
from transformers.monkey_patching import get_patch_mapping, register_patch_mapping
from transformers.utils.output_capturing import OutputRecorder

import kernelgen
from kernelgen.core.generator import fixes_since
from kernelgen.core.project import open_project
from kernelgen.loading.patching import isolated
from kernelgen.model import build_twin, resolve_model

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("drop-in")]


def process():
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    rules = conversion_mapping._checkpoint_conversion_mapping_cache
    return (
        get_patch_mapping(),
        {key: [rule.target_patterns for rule in found] for key, found in rules.items()},
        {*conversion_mapping.USER_REGISTERED_MAPPINGS},
        copy.deepcopy(Qwen3PreTrainedModel._can_record_outputs),
        {name: value for name, value in vars(modeling_utils).items() if callable(value)},
    )


def load(case, config, auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(case.checkpoint, use_kernels=True, kernel_config=config, **options)


@pytest.mark.parametrize("name", ["layer", "trains", "fused", "replaced", "chain"])
def test_a_later_model_is_stock_and_the_config_loads_again(cases, name, monkeypatch, tmp_path):
    case, llama = cases(name), write_checkpoint(tmp_path / "llama", "llama")
    wanted = logits(AutoModelForCausalLM.from_pretrained(llama, use_kernels=False))
    config, before = card_config(monkeypatch, case), process()
    mapping = dict(config.kernel_mapping)
    for _ in range(2):
        model = load(case, config)
        assert process() == before and config.kernel_mapping == mapping
    later = AutoModelForCausalLM.from_pretrained(llama, use_kernels=False)
    assert all(type(m).__module__.startswith(("torch", "transformers")) for m in later.modules())
    assert logits(later).equal(wanted)

    stock = case.stock()
    assert_close(logits(model), logits(stock))
    assert_close(*(m(TOKENS, output_hidden_states=True).hidden_states for m in (model, stock)))
    model.save_pretrained(tmp_path / "saved")
    assert_close(case.stock(tmp_path / "saved").state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", ["qwen3_vl", "llava"])
def test_towers_that_are_built_from_their_configs_leave_nothing(kind, monkeypatch, tmp_path):
    twin = build_twin(resolve_model(kind))
    twin.model.save_pretrained(tmp_path / "model")
    project = kernelgen.build(kernelgen.new("decoder-layer", model=kind, out=tmp_path / "k").root)
    case, inputs = Case(tmp_path / "model", project.root), twin.inputs()
    model = load(case, card_config(monkeypatch, case), type(twin.model))
    later = type(twin.model).from_pretrained(case.checkpoint, use_kernels=False)
    with launches() as launched:
        found, wanted = (m(**inputs, output_hidden_states=True) for m in (model, later))
    assert launched and len(wanted.hidden_states) > 2
    assert_close(found.hidden_states, wanted.hidden_states)


@pytest.mark.parametrize("released", [(1, "norm"), (2, "rmsnorm")])
def test_update_brings_the_fix_to_a_released_project(cases, released, monkeypatch, tmp_path):
    project = released_project(*released, tmp_path)
    assert "later models in the process" in fixes_since(open_project(project).generator)[-1]
    assert not kernelgen.update(project).conflicts
    assert "rest of the process" not in " ".join((project / "CARD.md").read_text().split())
    case, before = Case(cases("layer").checkpoint, kernelgen.build(project).root), process()
    model = load(case, card_config(monkeypatch, case))
    assert hasattr(model.model.norm, "scale") and process() == before


@pytest.mark.parametrize("when", ["registering", "building", "loading"])
def test_a_load_that_fails_leaves_nothing_for_the_next_model(cases, when, monkeypatch):
    case = cases("replaced")
    config, before, options = card_config(monkeypatch, case), process(), {}
    if when == "registering":
        config.kernel_mapping["Last"] = "no layer is named"
    else:
        options = {"hidden_act": "unknown"} if when == "building" else {"intermediate_size": 7}
    with pytest.raises((KeyError, RuntimeError, ValueError)):
        load(case, config, **options)
    assert when == "registering" or process() == before
    assert type(case.stock().model.norm).__module__.startswith("transformers")
    assert process() == before


def test_two_packages_load_together_and_a_strangers_entries_stay(cases, monkeypatch, tmp_path):
    first = cases("fused")
    second = type(first)(first.checkpoint, tmp_path / "attention")
    kernelgen.build(kernelgen.new("attention", model=first.checkpoint, out=second.project).root)
    mappings = [card_config(monkeypatch, case).kernel_mapping for case in (second, first)]
    with isolated():
        register_patch_mapping({"NoSuchLayer": nn.Identity, "Qwen3Attention": nn.Identity})
        rule = WeightRenaming("no.such", "weight.name")
        conversion_mapping.register_checkpoint_conversion_mapping("qwen3", [rule], overwrite=True)
        before = process()
        model = load(first, KernelConfig(mappings[0] | mappings[1], inherit_mapping=False))
        assert process() == before
    assert "qkv_proj" in str(model) and "gate_up" in str(model)
    assert_close(logits(model), logits(first.stock()))


def test_a_recorder_of_several_classes_still_records(cases, monkeypatch):
    table = {"hidden_states": OutputRecorder((Qwen3DecoderLayer, nn.GRU))}
    monkeypatch.setattr(Qwen3PreTrainedModel, "_can_record_outputs", table)
    model = load(cases("replaced"), card_config(monkeypatch, cases("replaced")))
    assert len(model(TOKENS, output_hidden_states=True).hidden_states) == 3


def test_a_layout_of_an_unrelated_class_is_recorded(cases, monkeypatch):
    monkeypatch.setattr(Qwen3PreTrainedModel, "_can_record_outputs", {"attentions": Qwen3RMSNorm})
    stock = cases("replaced").stock()
    model = load(cases("replaced"), card_config(monkeypatch, cases("replaced")))
    assert model.model.norm._forward_hooks and not isinstance(model.model.norm, Qwen3RMSNorm)
    assert stock.model._can_record_outputs == {"attentions": Qwen3RMSNorm}


def test_a_bare_backbone_loads_with_the_loss_in_the_mapping(cases, monkeypatch):
    case = cases("trains")
    model = load(case, card_config(monkeypatch, case), AutoModel)
    with launches() as launched:
        assert_close(model(TOKENS)[0], case.stock().model(TOKENS)[0])
    assert launched


@pytest.mark.parametrize("name", ["trains", "fused", "replaced", "chain"])
def test_use_kernels_is_a_switch_and_the_loader_is_quiet(cases, name, monkeypatch, caplog):
    def trained(model):
        with launches() as launched:
            loss = model.train()(TOKENS, labels=TOKENS).loss
            return (loss, logits(model)), launched

    case = cases(name)
    with caplog.at_level(logging.WARNING, "kernels"):
        model, (wanted, _) = load(case, card_config(monkeypatch, case)), trained(case.stock())
        other = copy.deepcopy(model)
        for is_on in (True, False, True):
            model.use_kernels = is_on
            found, launched = trained(model)
            assert_close(found, wanted)
            assert bool(launched) == is_on and trained(other)[1]
    assert "No kernel mapping" not in caplog.text


def test_the_switch_stays_on_in_the_mode_for_compiling(cases, monkeypatch):
    mode = Mode.INFERENCE | Mode.TORCH_COMPILE
    model = load(cases("layer"), card_config(monkeypatch, cases("layer")), kernels_mode=mode)
    with launches() as launched:
        model(TOKENS)
    assert "heads_forward" in launched


def test_a_stock_adapter_for_moved_layers_raises(cases, tmp_path):
    case = cases("fused")
    lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    peft.get_peft_model(case.stock(), lora).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"up_proj\.lora_A.*adapter=\.\.\."):
        peft.PeftModel.from_pretrained(case.with_kernels(), tmp_path)
