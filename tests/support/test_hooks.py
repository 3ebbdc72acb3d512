"""A kernel stands in for a child only if no hook or wrapper of any kind would run."""

from functools import partial, wraps
from types import MethodType

import pytest
import torch
from accuracy import DEVICE
from torch import nn
from torch.nn.modules import module as every_module

from kernelgen.templates.package._support.stock import Stock, is_stock, stands_in
from kernelgen.templates.package.mlp import project


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_counts(kind, everywhere, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # it would stay set
    layer = nn.Linear(4, 4)
    owner, prefix = (every_module, "register_module") if everywhere else (layer, "register")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert not is_stock(layer, Stock(nn.Linear))
    assert is_stock(layer, Stock(nn.Linear))


@torch.no_grad()
def test_a_global_hook_changes_a_projection():
    layer, x = nn.Linear(16, 16).to(DEVICE), torch.ones(1, 16, device=DEVICE)
    with every_module.register_module_forward_hook(lambda module, args, output: output * 0 + 3):
        assert project(x, layer).eq(3).all()


@stands_in(Stock())
def forward(self, x):
    return nn.RMSNorm.forward(self, x)


def tripled(self, x):
    return 3 * nn.RMSNorm.forward(self, x)


@wraps(forward)
def disguised(self, x):
    return tripled(self, x)


FORWARDS = {
    "a method": (lambda norm: MethodType(tripled, norm), False),
    "a partial": (lambda norm: partial(tripled, norm), False),
    "a wrapper of the kernel": (lambda norm: MethodType(disguised, norm), False),
    "another module's": (lambda norm: nn.RMSNorm(16, 100.0, device=DEVICE).forward, False),
    "its own, put back": (lambda norm: norm.forward, True),
    "the kernel": (lambda norm: MethodType(forward, norm), True),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", FORWARDS)
def test_a_forward_that_was_put_on_a_child_is_called(kind, compiled):
    forward_for, is_equal = FORWARDS[kind]
    norm, x = nn.RMSNorm(16, 1e-6, device=DEVICE), torch.ones(1)
    norm.forward = forward_for(norm)

    def may_skip():
        return x * is_stock(norm, Stock(nn.RMSNorm))

    torch.compiler.reset()
    run = torch.compile(may_skip, backend="eager", fullgraph=True) if compiled else may_skip
    assert run().item() == is_equal
