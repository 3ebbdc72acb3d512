"""A kernel stands in for a child only if no hook or wrapper of any kind would run."""

from functools import partial, wraps
from types import MethodType

import pytest
import torch
from accuracy import DEVICE
from torch import nn
from torch.nn.modules import module as every_module

from kernelgen.templates.package._support.guards import runs_as
from kernelgen.templates.package._support.runtime import is_plain_linear, is_unhooked
from kernelgen.templates.package.attention.norm import rms_norm_of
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


def kernels_forward(self, x):
    return nn.RMSNorm.forward(self, x)


kernels_forward.__module__ = "kernelgen.templates.package.layers"


def tripled(self, x):
    return 3 * nn.RMSNorm.forward(self, x)


@wraps(kernels_forward)
def disguised(self, x):
    return tripled(self, x)


FORWARDS = {
    "a method": (lambda norm: MethodType(tripled, norm), False),
    "a partial": (lambda norm: partial(tripled, norm), False),
    "a wrapper of the kernel": (lambda norm: MethodType(disguised, norm), False),
    "another module's": (lambda norm: nn.RMSNorm(16, 100.0, device=DEVICE).forward, False),
    "its own, put back": (lambda norm: norm.forward, True),
    "the kernel": (lambda norm: MethodType(kernels_forward, norm), True),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", FORWARDS)
def test_a_forward_that_was_put_on_a_child_is_called(kind, compiled):
    forward_for, is_equal = FORWARDS[kind]
    norm, x = nn.RMSNorm(16, 1e-6, device=DEVICE), torch.arange(32.0, device=DEVICE).view(2, 16)
    norm.forward = forward_for(norm)

    def run():
        may_skip = {is_unhooked(norm), is_untouched(norm), runs_as(norm, "RMSNorm")}
        return may_skip, rms_norm_of(norm, x, 1e-6)

    torch.compiler.reset()
    may_skip, y = torch.compile(run, backend="eager", fullgraph=True)() if compiled else run()
    assert may_skip == {is_equal}
    torch.testing.assert_close(y, norm(x))
