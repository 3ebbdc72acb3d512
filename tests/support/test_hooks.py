"""A kernel stands in for a child only if no hook of any kind would run."""

import pytest
import torch
from accuracy import DEVICE
from torch import nn
from torch.nn.modules import module as every_module

from kernelgen.templates.package._support.guards import runs_as
from kernelgen.templates.package._support.runtime import is_plain_linear, is_unhooked
from kernelgen.templates.package.decoder.children import is_untouched
from kernelgen.templates.package.mlp import project


def verdicts(layer):
    return {test(layer) for test in (is_plain_linear, is_unhooked, is_untouched)} | {
        runs_as(layer, "Linear")
    }


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_counts(kind, everywhere, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # it would stay set
    layer = nn.Linear(4, 4)
    owner, prefix = (every_module, "register_module") if everywhere else (layer, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert verdicts(layer) == {False}
    assert verdicts(layer) == {True}


@torch.no_grad()
def test_a_global_hook_changes_a_projection():
    layer, x = nn.Linear(16, 16).to(DEVICE), torch.ones(1, 16, device=DEVICE)
    with every_module.register_module_forward_hook(lambda module, args, output: output * 0 + 3):
        assert project(x, layer).eq(3).all()
