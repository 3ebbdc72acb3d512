"""A module that Transformers doesn't have, in a model that ships its own code."""

import json
import re
import shlex

import pytest
from transformers import dynamic_module_utils
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app

pytestmark = pytest.mark.thorough

CODE = """
import os
from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.activations import ACT2FN

LIMIT = 3.0

def capped(x: Tensor) -> Tensor:
    return LIMIT * torch.tanh(x / LIMIT)

class DynamicTanh(nn.Module):
    def __init__(self, width: int, slope: Optional[float] = 0.5):
        super().__init__()
        self.alpha = nn.Parameter(torch.full((1,), slope))
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * capped(F.softplus(self.alpha) * ACT2FN["silu"](x))

class Configured(nn.Module):
    def forward(self, x):
        return x.tanh() * 2 if os.sep else x

class HomeConfig(LlamaConfig):
    model_type = "homemade"

class HomeBackbone(LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.Sequential(DynamicTanh(config.hidden_size), Configured())

class HomeModel(LlamaForCausalLM):
    config_class = HomeConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = HomeBackbone(config)
        self.post_init()
"""


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = tmp_path / "home"
    model.mkdir()
    classes = {"AutoConfig": "home.HomeConfig", "AutoModelForCausalLM": "home.HomeModel"}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    sizes["num_hidden_layers"] = 2
    config = {"model_type": "homemade", "auto_map": classes, "vocab_size": 256, **sizes}
    (model / "config.json").write_text(json.dumps(config))
    (model / "home.py").write_text(CODE)
    return {"model": model, "trust_remote_code": True}


def test_a_class_of_the_models_own_gets_a_kernel(options, tmp_path):
    root = kernelgen.new("my-op", replaces="DynamicTanh", out=tmp_path / "op", **options).root
    assert "maths.tanh" in (root / "torch-ext/my_op/my_op/kernel.py").read_text()
    assert "transformers_modules" not in (root / "torch-ext/my_op/layers.py").read_text()
    names = ["imports", "logits", "train", "save", "backward", "kernel-ran"]
    report = kernelgen.check(root, only=names, **options)
    assert [(r.name, r.detail) for r in report.checks if r.status != "passed"] == []


def pasted(line, *more):
    result = CliRunner().invoke(app, [*shlex.split(line)[1:], *more])
    assert result.exit_code == 0, result.output
    return result.output


def test_each_suggested_command_works_as_pasted(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scanned = pasted("kernelgen scan home --trust-remote-code")
    norm, *others = sorted(re.findall(r"kernelgen .*", scanned), key=lambda c: "rmsnorm" not in c)
    assert all(line.endswith("--trust-remote-code") for line in others)
    pasted(norm)
    # The name makes a class that is called as the model's own is.
    own = "kernelgen new dynamic-tanh --replaces DynamicTanh --model home --trust-remote-code"
    check = re.search(r"kernelgen check.*", pasted(own))[0]  # there are two projects by now
    assert "1 passed" in pasted(check, "--only", "logits")

    refusal = CliRunner().invoke(app, ["update", "rmsnorm", "--trust-remote-code"]).output
    assert "Name that folder with --model" in refusal
    assert "up to date" in pasted("kernelgen update rmsnorm --trust-remote-code --model home")
    assert "Added" in pasted(own, "--out", "rmsnorm")


def test_optimize_checks_it_too(options, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgen.checks.catalog.GROUPS", {"model": ("logits",)})
    result = kernelgen.optimize(out=tmp_path / "all", **options)
    assert [check.status for check in result.report.checks] == ["passed"]


def test_one_that_needs_more_than_torch_is_refused(options, tmp_path):
    with pytest.raises(kernelgen.UsageError, match="can't carry its `os`"):
        kernelgen.new("my-op", replaces="Configured", out=tmp_path / "op", **options)
