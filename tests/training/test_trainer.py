import runpy

import peft
import pytest
import torch
from safetensors.torch import load_file
from tiny_models import EXAMPLES, TOKENS, assert_close, logits
from transformers import ByT5Tokenizer, Trainer, TrainingArguments

pytestmark = pytest.mark.thorough

EXAMPLE = runpy.run_path(EXAMPLES / "finetune.py")


def train(model, folder, trainer=Trainer, resume=None, **options):
    """The losses of three steps, with a checkpoint after the second."""
    settings = TrainingArguments(
        folder,
        **{"max_steps": 3, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2} | options,
        per_device_train_batch_size=1,
        optim="sgd",
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    run = trainer(model, settings, train_dataset=[{"input_ids": t, "labels": t} for t in TOKENS])
    run.train(resume_from_checkpoint=resume)
    return torch.tensor([entry["loss"] for entry in run.state.log_history if "loss" in entry])


@pytest.mark.parametrize("name", ["fused", "replaced"])
def test_training_follows_the_stock_model_and_resumes(cases, tmp_path, name):
    case = cases(name)
    stock, model = case.stock(), case.with_kernels()
    expected = train(stock, tmp_path / "stock")
    assert_close(train(model, tmp_path, gradient_checkpointing=True), expected)
    assert_close(logits(case.stock(tmp_path / "checkpoint-3")), logits(stock))

    resumed = case.with_kernels()
    assert_close(train(resumed, tmp_path, resume=str(tmp_path / "checkpoint-2")), expected)
    assert_close(resumed.state_dict(), model.state_dict())


def test_autocast_is_as_near_to_float32_as_the_stock_models(cases):
    case = cases("fused")

    def gradients(model, **autocast):
        with torch.autocast("cpu", torch.float16, **autocast):
            loss = model.train()(TOKENS, labels=TOKENS).loss
        loss.backward()
        return model.get_input_embeddings().weight.grad

    exact = gradients(case.stock(), enabled=False)
    errors = [(gradients(model) - exact).norm() for model in (case.with_kernels(), case.stock())]
    assert 0 < errors[0] < 2 * errors[1]


def test_lora_follows_the_stock_model_and_resumes(cases, tmp_path):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"])
        return peft.get_peft_model(model, config)

    case = cases("kept")
    stock, resumed = adapted(case.stock()), adapted(case.with_kernels())
    expected = train(stock, tmp_path / "stock")
    assert_close(train(adapted(case.with_kernels()), tmp_path), expected)
    train(resumed, tmp_path, resume=str(tmp_path / "checkpoint-2"))
    assert_close(logits(resumed), logits(stock))


def test_weight_decay_misses_fused_weights_unless_it_goes_by_shape(cases, tmp_path):
    case, options = cases("fused"), {"weight_decay": 10.0}
    stock, model = case.stock(), case.with_kernels()
    train(stock, tmp_path, max_steps=1, **options)
    train(model, tmp_path, EXAMPLE["MatrixDecayTrainer"], max_steps=1, **options)
    assert_close(logits(model), logits(stock))
    assert not any("gate_up" in name for name in Trainer.get_decay_parameter_names(None, model))


@pytest.mark.parametrize("name", ["fused", "kept", "replaced", "biased", "chain"])
def test_load_state_dict_takes_stock_names_its_own_and_shards(cases, name):
    case = cases(name)
    model = case.with_kernels()
    own = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    stock = case.stock().state_dict()
    for load in (
        lambda: model.load_state_dict(stock),
        lambda: model.load_state_dict(own),
        lambda: [model.load_state_dict({key: stock[key]}, strict=False) for key in stock],
    ):
        for parameter in model.parameters():
            parameter.data.zero_()
        load()
        torch.testing.assert_close(model.state_dict(), own, rtol=0, atol=0)


@pytest.mark.parametrize("flags", [[], ["--lora"]])
def test_the_example_saves_a_trained_stock_checkpoint(cases, tmp_path, flags):
    case = cases("fused")
    ByT5Tokenizer().save_pretrained(case.checkpoint)
    (tmp_path / "text").write_text("kernels")
    paths = [case.checkpoint, case.project, tmp_path / "text", "--out", tmp_path]
    EXAMPLE["main"]([*map(str, paths), "--steps=1", "--length=4", *flags])
    before, after = (load_file(f / "model.safetensors") for f in (case.checkpoint, tmp_path))
    assert after.keys() == before.keys()
    for key in (key for key in before if "proj" in key):
        assert 0 < (after[key] - before[key]).abs().max() < 0.01
