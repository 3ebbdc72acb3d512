"""Offloading, and sharing a process with other models."""

import copy
import shutil
import sys

import pytest
import torch
from kernels import Mode
from safetensors.torch import load_file
from tiny_models import TOKENS, assert_close, logits

import kernelgen
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import LocalKernelConfig, isolated

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("name", ["layer", "fused", "replaced"])
def test_an_automatic_device_map_offloads_whole_layers(cases, tmp_path, name):
    case = cases(name)
    # The embeddings, the head's room and half a layer fit.
    model = case.with_kernels(
        device_map="auto", max_memory={"cpu": 125_000}, offload_folder=tmp_path
    )
    layers = {key: place for key, place in model.hf_device_map.items() if "layers" in key}
    assert "disk" in layers.values()
    assert all(key.count(".") <= 2 for key in layers)
    assert_close(logits(model.train()), logits(case.stock()))


def test_models_with_and_without_kernels_share_a_process(cases):
    def hidden_states(model):
        with torch.no_grad():
            return model(TOKENS[:1], output_hidden_states=True).hidden_states

    case = cases("fused")
    first = case.stock()
    expected, plan = hidden_states(first), copy.deepcopy(type(first.config).base_model_tp_plan)
    models = [case.stock(), case.from_pretrained(), case.stock()]
    models += [cases("replaced").from_pretrained(), case.from_pretrained(), case.stock()]
    assert len(expected) == 3
    for model in models:
        assert_close(hidden_states(model), expected)
    last = models[-1]
    assert last.state_dict().keys() == first.state_dict().keys()
    assert (last.tp_plan, last._no_split_modules) == (first.tp_plan, first._no_split_modules)
    assert type(last.config).base_model_tp_plan == plan


@pytest.mark.parametrize("route", ["stock", "kernelgen"])
@pytest.mark.parametrize("name", ["layer", "fused", "replaced"])
def test_a_model_that_was_loaded_earlier_keeps_its_recorded_outputs(cases, name, route):
    def recorded(model):
        with torch.no_grad():
            output = model(TOKENS[:1], output_hidden_states=True, output_attentions=True)
        return output.hidden_states + output.attentions

    case, eager = cases(name), {"attn_implementation": "eager"}
    package, expected = open_package(case.project), recorded(case.stock(**eager))
    teacher = case.stock(**eager)
    with isolated(package.uses):
        if route == "stock":
            config = LocalKernelConfig(package, Mode.INFERENCE)
            student = type(teacher).from_pretrained(case.checkpoint, kernel_config=config, **eager)
        else:
            student = case.from_pretrained(**eager)
        assert len(expected) == 5
        assert_close(recorded(teacher), expected)
        assert_close(recorded(student), expected)


@pytest.mark.parametrize("name", ["layer", "fused", "kept", "replaced", "biased", "chain"])
def test_stock_transformers_loads_the_same_kernels_again(cases, tmp_path, name):
    """As for a policy and its reference model. Each load registers the rules once more."""
    case = cases(name)
    stock, package = case.stock(), open_package(case.project)
    with isolated(package.uses):
        for _ in range(3):
            config = LocalKernelConfig(package, Mode.INFERENCE)
            model = type(stock).from_pretrained(
                case.checkpoint, use_kernels=True, kernel_config=config
            )
            assert_close(logits(model), logits(stock))
            model.save_pretrained(tmp_path)
            saved = load_file(tmp_path / "model.safetensors")
            torch.testing.assert_close(saved, dict(stock.state_dict()), rtol=0, atol=0)


def test_loading_writes_nothing_where_another_rank_may_be_hashing(cases, tmp_path, monkeypatch):
    case = cases("fused")
    project = shutil.copytree(case.project, tmp_path / "p", ignore=shutil.ignore_patterns("build"))
    (layers,) = project.glob("torch-ext/*/layers.py")
    layers.write_text(layers.read_text() + "# a new id, so that it is imported afresh\n")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    logits(kernelgen.from_pretrained(case.checkpoint, project))
    assert not list(project.glob("build/**/__pycache__"))
    assert not sys.dont_write_bytecode


def test_a_merged_weight_in_bytes_is_not_split_into_a_corrupt_checkpoint(cases, tmp_path):
    model = cases("fused").with_kernels().requires_grad_(False)
    weight = model.model.layers[0].post_attention_layernorm.gate_up_proj.weight
    weight.data = weight.data.to(torch.int8)
    with pytest.raises(ValueError, match=r"gate_proj\.weight is quantised"):
        model.save_pretrained(tmp_path)
