"""Moved names stay inside the model, or else the card says where they show."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, assert_close, logits, write_checkpoint
from transformers.core_model_loading import WeightRenaming

import kernelgen
from kernelgen.templates.package._support.stock_names import _from_inside

pytestmark = pytest.mark.thorough
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))


@pytest.mark.parametrize("name", ["fused", "replaced", "biased", "chain"])
def test_the_backbone_saves_the_stock_checkpoint(cases, tmp_path, name):
    cases(name).from_pretrained().model.save_pretrained(tmp_path)
    wanted = dict(cases(name).stock().model.state_dict())
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), wanted, rtol=0, atol=0)


def test_a_rule_that_names_the_backbone_applies_inside_it():
    rule = WeightRenaming("model.norm.weight", "model.norm.scale")
    saving = _from_inside(rule, ["outer", "model"]).reverse_transform()
    assert saving.rename_source_key("norm.scale")[0] == "norm.weight"
    assert saving.rename_source_key("layers.0.norm.scale")[0] == "layers.0.norm.scale"


@pytest.mark.parametrize("name", ["fused", "replaced"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop(UP),
        lambda state: state.pop(DOWN),
        lambda state: state.pop("model.layers.1.self_attn.k_proj.weight"),
        lambda state: state.update({GATE: torch.ones(47, 32), UP: torch.ones(49, 32)}),
        lambda state: state.update({DOWN: torch.ones(3, 3)}),
    ],
)
def test_a_strict_load_gives_the_stock_error(cases, name, damage):
    errors = []
    for model in (cases(name).stock(), cases(name).with_kernels()):
        state = cases(name).stock().state_dict()
        damage(state)
        with pytest.raises(RuntimeError) as raised:
            model.load_state_dict(state)
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_parts_that_only_add_up_to_the_right_size_do_not_load(cases, tmp_path):
    case = cases("fused")
    checkpoint = write_checkpoint(tmp_path, "qwen3")
    state = load_file(checkpoint / "model.safetensors")
    state |= {GATE: torch.ones(47, 32), UP: torch.ones(49, 32)}
    save_file(state, checkpoint / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(RuntimeError, match="conversion"):
        kernelgen.from_pretrained(checkpoint, case.project)


def mlp_input(model):
    seen = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    logits(model, TOKENS)
    return seen[0]


def test_a_fusions_card_states_what_it_changes(cases):
    case = cases("fused")
    model, stock = case.from_pretrained(), case.stock()
    assert not torch.allclose(mlp_input(model), mlp_input(stock), atol=0.01)
    assert model.state_dict().keys() != stock.state_dict().keys()
    card = " ".join((case.project / "CARD.md").read_text().split())
    for words in ("forward hooks", "assigning", "modules_to_save", "state_dict()"):
        assert words in card
    assert "save_original_format=False" in card and "gated-mlp --keep-projections" in card


def test_the_alternative_on_that_card_keeps_hooks_and_names(cases, tmp_path):
    where = {"model": cases("fused").checkpoint, "out": tmp_path / "kept"}
    kernelgen.new("gated-mlp", keep_projections=True, **where)
    kernelgen.new("rmsnorm", stateless=True, **where)
    model, stock = kernelgen.from_pretrained(*where.values()), cases("fused").stock()
    assert_close(mlp_input(model), mlp_input(stock))
    assert model.state_dict().keys() == stock.state_dict().keys()
