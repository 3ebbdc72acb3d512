import gc
import weakref

import pytest
from torch import nn
from torch.nn.modules.module import _global_module_registration_hooks as torch_hooks

from kernelgen.templates.package._support.holders import for_each_model


class Model(nn.Module):
    base_model_prefix = "model"


class Layout(nn.Module):
    def __init__(self, seen):
        super().__init__()
        for_each_model(self, seen.append)


def our_hooks():
    """Packages that other tests have imported have hooks of their own."""
    return [hook for hook in torch_hooks.values() if hook.__module__ == for_each_model.__module__]


def test_models_are_found_innermost_first_and_then_the_hook_goes():
    seen, inner, root = [], Model(), Model()
    inner.layers = nn.ModuleList([nn.Sequential(Layout(seen)) for _ in range(2)])
    root.model = inner
    root.head = nn.Linear(1, 1)
    assert seen == [inner, inner, root, root]
    assert our_hooks()
    root.state_dict()
    assert not our_hooks()
    Model().wrapped = root
    assert len(seen) == 4


def test_a_list_that_is_filled_after_it_was_attached():
    seen, root = [], Model()
    root.layers = nn.ModuleList()
    root.layers.append(Layout(seen))
    root.norm = nn.Identity()
    root.state_dict()
    assert seen == [root]


def test_a_model_that_was_missed_is_an_error_before_any_weight_loads():
    root = Model()
    root.layers = nn.ModuleList()
    root.layers.insert(0, Layout([]))  # this doesn't call Torch's hook
    with pytest.raises(RuntimeError, match=r"Layout at layers\.0 didn't find its model"):
        root.state_dict()
    assert not our_hooks()


def test_a_layout_outside_any_model_works_and_can_be_freed():
    unused = weakref.ref(Layout([]))
    gc.collect()
    assert unused() is None
    assert nn.Sequential(Layout([])).state_dict() == {}
