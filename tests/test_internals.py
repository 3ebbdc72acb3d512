"""These fail when a private name of Transformers or torch moves, or stops meaning the same."""

import pytest
import torch
from transformers.conversion_mapping import (
    WeightRenaming,
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)

from kernelgen import internals
from kernelgen.model import build_twin, resolve_model


@pytest.fixture(scope="module")
def twin():
    return build_twin(resolve_model("llama"))


def test_conversion_rules_are_forgotten():
    with internals.conversion_rules_restored():
        register_checkpoint_conversion_mapping("made-up", [WeightRenaming("a", "b")])
        assert get_checkpoint_conversion_mapping("made-up")
    assert get_checkpoint_conversion_mapping("made-up") is None


def test_recorders_are_put_back(twin):
    table = type(twin.model)._can_record_outputs
    before = table["hidden_states"]
    with internals.output_recorders_restored():
        table["hidden_states"] = torch.nn.Identity
    assert table["hidden_states"] is before


def test_a_model_with_its_own_recorders_ignores_the_classs(twin):
    with internals.output_recorders_restored():
        internals.keep_own_output_recorders(twin.model)
        type(twin.model)._can_record_outputs["hidden_states"] = torch.nn.Identity
        states = twin.model(**twin.inputs(), output_hidden_states=True).hidden_states
    assert len(states) == twin.config.num_hidden_layers + 1


def test_a_model_names_its_layers_and_its_functions(twin):
    assert "LlamaDecoderLayer" in internals.unsplit_class_names(twin.model)
    assert "rotary_pos_emb" in internals.kernel_functions(twin.model.model.layers[0].self_attn)


def test_views_and_allocations_are_not_operations():
    x = torch.ones(2, 3)
    assert internals.count_operations(lambda: (x.t() + 1).exp().new_empty(2).view(-1)) == 2
