"""These fail when a private name of Transformers or torch moves, or stops meaning the same."""

import pytest
import torch
import transformers
from transformers.conversion_mapping import (
    WeightRenaming,
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.monkey_patching import register_patch_mapping

from kernelgen.compat import transformers as internals
from kernelgen.compat.kernels import kernel_functions
from kernelgen.compat.torch import count_operations, decrement_all, is_operator
from kernelgen.loading.patching import isolated
from kernelgen.model import build_twin, resolve_model


@pytest.fixture(scope="module")
def twin():
    return build_twin(resolve_model("llama"))


def test_conversion_rules_are_forgotten():
    with internals.conversion_rules_restored():
        register_checkpoint_conversion_mapping("made-up", [WeightRenaming("a", "b")])
        assert get_checkpoint_conversion_mapping("made-up")
    assert get_checkpoint_conversion_mapping("made-up") is None


def test_quick_patching_lists_the_same_names():
    with internals.quick_patching():
        names = dir(transformers)
    assert names == dir(transformers)


def test_recorders_are_put_back(twin):
    table = type(twin.model)._can_record_outputs
    before = table["hidden_states"]
    with internals.output_recorders_restored():
        table["hidden_states"] = torch.nn.Identity
    assert table["hidden_states"] is before


def test_a_layout_that_extends_no_stock_class_still_has_its_outputs_recorded(twin):
    stock = type(twin.model.model.layers[0].self_attn)

    class Foreign(torch.nn.Module):
        def __init__(self, *args, **kwargs):
            super().__init__()
            self.inner = stock(*args, **kwargs)

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    with isolated():
        register_patch_mapping({stock.__name__: Foreign})
        options = {"config": twin.config, "state_dict": {}, "attn_implementation": "eager"}
        model = type(twin.model).from_pretrained(None, **options)
        internals.hook_patched_outputs(model)
    layer = model.model.layers[0].self_attn
    assert layer._forward_hooks and not layer.inner._forward_hooks
    assert len(model(**twin.inputs(), output_attentions=True).attentions) == 2
    assert type(twin.model.model)._can_record_outputs["attentions"] is stock


def test_a_model_names_its_layers_and_its_functions(twin):
    assert "LlamaDecoderLayer" in internals.unsplit_class_names(twin.model)
    assert "rotary_pos_emb" in kernel_functions(twin.model.model.layers[0].self_attn)


def test_an_op_is_told_from_a_function():
    assert is_operator(torch.ops.aten.add) and not is_operator(torch.add)


def test_positions_are_rewound_together():
    positions = [torch.tensor(3), torch.tensor(7)]
    decrement_all(positions)
    assert positions == [2, 6]


def test_views_and_allocations_are_not_operations():
    x = torch.ones(2, 3)
    assert count_operations(lambda: (x.t() + 1).exp().new_empty(2).view(-1)) == 2
