"""Loading a checkpoint that doesn't hold every weight of the model."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, Case, assert_close, write_checkpoint, write_default_package

import kernelgen


def without(case, part, folder, **more):
    case.stock().config.save_pretrained(folder)
    tensors = load_file(case.checkpoint / "model.safetensors")
    kept = {key: tensor for key, tensor in tensors.items() if part not in key}
    save_file(kept | more, folder / "model.safetensors", {"format": "pt"})
    return Case(folder, case.project)


def test_a_checkpoint_with_another_head_loads_and_passes_the_check(cases, tmp_path):
    case = without(cases("fused"), "lm_head", tmp_path, **{"score.weight": torch.ones(2, 32)})
    model, info = case.from_pretrained(output_loading_info=True)
    assert (info["missing_keys"], info["unexpected_keys"]) == ({"lm_head.weight"}, {"score.weight"})
    assert_close(model.model(TOKENS)[0], case.stock().model(TOKENS)[0])
    (result,) = kernelgen.check(case.project, model=str(tmp_path), only=["real-weights"]).checks
    assert result.status == "passed", result.detail


def test_a_rule_that_loses_a_weight_is_refused(tmp_path):
    case = Case(write_checkpoint(tmp_path / "model", "qwen3"), tmp_path / "kernel")
    kernelgen.new("rmsnorm", model=case.checkpoint, out=case.project)
    (layers,) = case.project.glob("torch-ext/*/layers.py")
    layers.write_text(layers.read_text().replace('"norm.scale"', '"norm.lost"'))
    with pytest.raises(kernelgen.KernelgenError, match=r"norm\.scale is left unloaded"):
        case.from_pretrained()


def test_a_moved_weight_that_is_missing_is_named_and_the_advice_works(cases, tmp_path):
    case = without(cases("fused"), "down_proj", tmp_path / "partial")
    with pytest.raises(kernelgen.KernelgenError, match=r"norm\.down_proj\.weight, which belongs"):
        case.from_pretrained()
    stock = case.stock()
    stock.save_pretrained(tmp_path / "whole")
    model = Case(tmp_path / "whole", case.project).from_pretrained()
    assert_close(model(TOKENS).logits, stock(TOKENS).logits)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "changes", "start"),
    [
        ("qwen3", {}, 1),
        ("gemma2", {}, 0),  # filled by the name of its class
        ("qwen3_5_text", {"layer_types": ["full_attention"] * 2}, 0),  # and by `isinstance`
    ],
)
def test_the_default_package_fills_a_missing_norm_as_stock_does(
    model_type, changes, start, tmp_path
):
    checkpoint = write_checkpoint(tmp_path / "model", model_type, **changes)
    case = without(write_default_package(checkpoint, tmp_path / "layer"), "norm", tmp_path / "part")
    ours = case.from_pretrained()
    assert type(ours.model.norm).__qualname__.endswith("Layout")
    assert ours.model.norm.weight.eq(start).all()
    torch.testing.assert_close(ours.state_dict(), case.stock().state_dict(), rtol=0, atol=0)
