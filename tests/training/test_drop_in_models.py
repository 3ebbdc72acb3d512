"""What `optimize` writes for other kinds of layer, and beside the other recipes."""

import pytest
import torch
from tiny_models import TOKENS, assert_close, logits, write_checkpoint, write_default_package
from transformers import Trainer, TrainingArguments

from kernelgen.core.project import open_project

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SLOW = pytest.mark.slow


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "changes", "beside"),
    [
        ("qwen3_moe", EXPERTS, "moe-experts"),
        ("gpt2", {"n_inner": 48}, "layernorm"),  # `Trainer` spares `ln_1` by its class
        pytest.param("apertus", {}, "derived", marks=SLOW),
        pytest.param("gemma3_text", {}, "rmsnorm", marks=SLOW),  # sandwich
        pytest.param("olmo2", {}, "rmsnorm", marks=SLOW),  # post-norm
        pytest.param("granite", {"residual_multiplier": 0.3}, "rmsnorm", marks=SLOW),
        pytest.param("cohere", {}, "layernorm", marks=SLOW),  # parallel attention and MLP
    ],
)
def test_names_decay_and_a_training_step_are_the_stock_ones(model_type, changes, beside, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "model", model_type, **changes)
    case = write_default_package(checkpoint, tmp_path / "layer", train=True)
    recipes = {kernel.recipe for kernel in open_project(case.project).kernels}
    assert recipes >= {"decoder-layer", "fused-loss", beside}

    both = case.from_pretrained(), case.stock()
    torch.testing.assert_close(*(model.state_dict() for model in both), rtol=0, atol=0)
    for path, stock in both[1].named_modules():  # a missing weight is filled by its module's class
        assert isinstance(both[0].get_submodule(path), type(stock)), path
    options = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    ours, theirs = (Trainer(m, options).get_decay_parameter_names(m) for m in both)
    assert ours == theirs
    assert_close(*(logits(model, TOKENS[:1, :1]) for model in both))

    def step(model):
        torch.manual_seed(0)
        loss = model.train()(TOKENS, labels=TOKENS).loss
        loss.backward()
        return loss, {name: p.grad for name, p in model.named_parameters()}

    assert_close(*map(step, both))
