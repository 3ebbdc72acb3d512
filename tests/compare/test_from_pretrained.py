"""Each argument of `kernelgen.from_pretrained` means what it does to Transformers."""

import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, KernelConfig

import kernelgen
from kernelgen.core.errors import Refused
from kernelgen.model import build_twin, resolve_model

IDS = torch.tensor([[5, 17, 40, 9]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny checkpoint whose MLP uses the exact GELU, and a stateless package for it."""
    folder = tmp_path_factory.mktemp("gelu")
    model = build_twin(resolve_model(None)).model
    model.config.hidden_act = "gelu"
    model.save_pretrained(folder / "model")
    kernelgen.new("gated-mlp", stateless=True, model=folder / "model", out=folder / "kernel")
    return folder


@pytest.fixture(scope="module")
def unguarded(folder):
    """The package after its owner has removed the test that would run the stock code."""
    (layers,) = shutil.copytree(folder / "kernel", folder / "unguarded").glob(
        "torch-ext/*/layers.py"
    )
    layers.write_text(re.sub(r"(?s)    @stands_in\(.*?(?=    def forward)", "", layers.read_text()))
    return "unguarded"


def load(folder, model="model", kernel="kernel", **arguments):
    return kernelgen.from_pretrained(model and folder / model, folder / kernel, **arguments)


def assert_as_stock(model, folder, **arguments):
    stock = AutoModelForCausalLM.from_pretrained(folder / "model", **arguments)
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("activation", ["relu", "gelu_pytorch_tanh"])
def test_an_override_that_changes_the_maths_gets_the_stock_code(folder, activation):
    assert_as_stock(load(folder, hidden_act=activation), folder, hidden_act=activation)


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_labels"])
def test_an_override_is_held_to_the_limits_on_a_config(folder, field):
    with pytest.raises(kernelgen.UsageError, match=f"{field}.*the limit is"):
        load(folder, **{field: 10**9})


@pytest.mark.thorough
def test_a_config_that_is_passed_is_the_one_that_is_proven(folder, unguarded, tmp_path):
    config = AutoConfig.from_pretrained(folder / "model", hidden_act="relu")
    config.save_pretrained(tmp_path)
    for given in (config, tmp_path):
        with pytest.raises(Refused, match="don't fit"):
            load(folder, kernel=unguarded, config=given)


@pytest.mark.thorough
def test_overrides_that_fit_take_effect(folder):
    arguments = {"rms_norm_eps": 0.5, "output_attentions": True, "attn_implementation": "eager"}
    model = load(folder, **arguments)
    assert_as_stock(model, folder, **arguments)
    assert len(model(IDS).attentions) == 2


@pytest.mark.thorough
def test_the_config_is_looked_up_where_the_weights_are(folder, unguarded):
    shutil.copytree(folder / "model", folder / "repo/inner")
    assert_as_stock(load(folder, "repo", subfolder="inner"), folder)
    AutoConfig.from_pretrained(folder / "model").save_pretrained(folder / "repo")
    relu = AutoConfig.from_pretrained(folder / "model", hidden_act="relu")
    relu.save_pretrained(folder / "repo/inner")
    with pytest.raises(Refused, match="don't fit"):
        load(folder, "repo", unguarded, subfolder="inner")


@pytest.mark.thorough
def test_a_revision_is_read_from_the_named_cache_with_no_network(folder):
    repo, commit = folder / "cache/models--owner--tiny", "c" * 40
    shutil.copytree(folder / "model", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/v2").write_text(commit)
    where = {"revision": "v2", "cache_dir": folder / "cache", "local_files_only": True}
    assert_as_stock(kernelgen.from_pretrained("owner/tiny", folder / "kernel", **where), folder)
    with pytest.raises(kernelgen.UsageError, match="can't load the config"):
        kernelgen.from_pretrained("owner/tiny", folder / "kernel", **where | {"revision": "v3"})


def test_weights_can_come_from_a_state_dict(folder):
    stock = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert_as_stock(load(folder, None, config=stock.config, state_dict=stock.state_dict()), folder)


def test_the_arguments_that_choose_kernels(folder):
    stock = load(folder, use_kernels=False, hidden_act="relu")
    assert_as_stock(stock, folder, hidden_act="relu")
    assert load(folder, use_kernels=True).use_kernels
    with pytest.raises(kernelgen.UsageError, match="kernel_config"):
        load(folder, kernel_config=KernelConfig({}))
