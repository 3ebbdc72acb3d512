"""Twenty steps on real weights. Without a GPU the kernels' PyTorch reference runs."""

import os
import subprocess
import sys

import peft
import pytest
import torch
from tiny_models import EXAMPLES, NORM_AND_MLP, Case, logits
from transformers import AutoTokenizer, Trainer, TrainingArguments

import kernelgen

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") == "1", reason="too slow unless TRITON_INTERPRET=0"
    ),
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK_PROCESS = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], use_kernels=False)
with torch.no_grad():
    torch.save(model(torch.load(sys.argv[2])).logits, sys.argv[2])
"""


def losses(model, rows, folder, rate):
    settings = TrainingArguments(
        folder,
        max_steps=20,
        per_device_train_batch_size=1,
        learning_rate=rate,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history[:20]])


def adapted(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


@pytest.mark.parametrize("lora", [True, False])
def test_twenty_steps_follow_the_stock_model(tmp_path, lora):
    text = (EXAMPLES.parent / "LICENSE").read_text()
    words = " ".join(text.split()[:100])
    rows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(words)["input_ids"][:64]).view(4, 16)
    # One adapter on a merged projection is another model than one on each part.
    project = kernelgen.fuse(NORM_AND_MLP, model=MODEL, keep_projections=lora, out=tmp_path / "k")
    case = Case(MODEL, project.root)
    prepare, rate = (adapted, 1e-3) if lora else (lambda model: model, 2e-5)

    expected = losses(prepare(case.stock(dtype=torch.float32)), rows, tmp_path, rate)
    model = prepare(case.from_pretrained(dtype=torch.float32))
    found = losses(model, rows, tmp_path, rate)
    trained = logits(model, rows)
    (model.merge_and_unload() if lora else model).save_pretrained(tmp_path / "saved")
    torch.save(rows, exchange := tmp_path / "exchange.pt")
    subprocess.run([sys.executable, "-c", STOCK_PROCESS, tmp_path / "saved", exchange], check=True)

    apart, off = (found - expected).abs().max(), (torch.load(exchange) - trained).abs().max()
    print(f"\nloss {found[0]:.3f} to {found[-1]:.3f}, {apart:.1e} apart; logits {off:.1e}")
    assert found[-4:].mean() < 0.7 * found[:4].mean()
    assert apart < 1e-3
    assert off < 1e-3
