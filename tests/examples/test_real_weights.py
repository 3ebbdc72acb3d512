"""Published checkpoints, in float32, with the Triton code itself running."""

import pytest
import torch
from accuracy import DEVICE
from transformers import AutoTokenizer

import kernelgen
from kernelgen.model import resolve_model

pytestmark = pytest.mark.thorough

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
PROMPTS = ["The capital of France is", "Once"]


def assert_matches_stock(name, project, prompts, new_tokens):
    options = {"dtype": torch.float32, "device_map": DEVICE}
    stock = resolve_model(name).model_class.from_pretrained(name, use_kernels=False, **options)
    model = kernelgen.from_pretrained(name, project, **options)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(DEVICE)
    with torch.no_grad():
        error = (model(**inputs).logits - stock(**inputs).logits)[inputs.attention_mask.bool()]
    assert 0 < error.abs().max() < 1e-3  # exactly zero would be the stock code running
    if new_tokens:
        greedy = {"max_new_tokens": new_tokens, "do_sample": False}
        assert torch.equal(model.generate(**inputs, **greedy), stock.generate(**inputs, **greedy))


def test_the_default_norm_on_smollm2(rmsnorm_project):
    assert_matches_stock(SMOL, rmsnorm_project, PROMPTS[:1], new_tokens=4)


@pytest.mark.slow
def test_the_default_fusion_on_smollm2(fusion_project):
    assert_matches_stock(SMOL, fusion_project, PROMPTS[:1], new_tokens=4)


@pytest.mark.slow
def test_an_optimized_smollm2_on_a_padded_batch(tmp_path):
    result = kernelgen.optimize(SMOL, out=tmp_path)
    assert result.ok
    assert_matches_stock(SMOL, result.root, PROMPTS, new_tokens=4)


@pytest.mark.slow
def test_gpt2(tmp_path):
    kernelgen.new("layernorm", model=GPT2, out=tmp_path)
    kernelgen.fuse(["ln_2", "mlp"], out=tmp_path)
    assert_matches_stock(GPT2, tmp_path, PROMPTS[:1], new_tokens=4)


@pytest.mark.slow
def test_bert(tmp_path):
    kernelgen.new("layernorm", model=BERT, out=tmp_path)
    assert_matches_stock(BERT, tmp_path, PROMPTS, new_tokens=0)
