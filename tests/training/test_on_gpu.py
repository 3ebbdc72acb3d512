"""LoRA, autocast and quantised layers on a GPU, each with the package's kernels in its profile."""

import re

import peft
import pytest
import torch
from tiny_models import TOKENS, assert_close, logits
from torch.profiler import ProfilerActivity, profile
from transformers import TorchAoConfig

from kernelgen.templates.package._support.launch import is_hopper

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["layer", "fused", "replaced"])]
ON_GPU = {"device_map": "cuda"}


def profiled(case, action):
    """What `action` returns, and the ops (such as rms_norm) whose kernels it launched."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        result = action()
        torch.cuda.synchronize()
    ran = {event.name for event in profiler.events() if event.device_type.name == "CUDA"}
    ours = {
        name: path.parent.name
        for path in case.project.glob("torch-ext/*/*/*kernel.py")
        for name in ran.intersection(re.findall(r"^def (\w+)", path.read_text(), re.M))
    }
    print("\nlaunched:", *sorted(ours))
    return result, set(ours.values())


def ops(name):
    return {"rms_norm", "mlp"} | ({"attention"} if name != "fused" else set())


def step(model, autocast=False):
    """The gradients of what the stock model and one with kernels both name alike."""
    tokens = TOKENS.to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model.train()(tokens, labels=tokens).loss
    loss.backward()
    return {n: p.grad for n, p in model.named_parameters() if p.requires_grad and "o_proj" in n}


def test_lora(cases, tmp_path, name):
    case = cases(name)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(case.stock(**ON_GPU), config)
    stock.save_pretrained(tmp_path, save_embedding_layers=False)
    model = case.from_pretrained(adapter=tmp_path, **ON_GPU)
    assert_close(logits(model, TOKENS[:1, :1]), logits(stock, TOKENS[:1, :1]))

    model.set_requires_grad("default")
    gradients, launched = profiled(case, lambda: step(model))
    assert len(gradients) == 4
    assert_close(gradients, step(stock))
    assert launched == ops(name) | ({"decoder"} if name == "layer" else set())


def test_autocast_over_float32_weights(cases, name):
    case = cases(name)
    model, exact = case.with_kernels(**ON_GPU), step(case.stock(**ON_GPU))
    gradients, launched = profiled(case, lambda: step(model, autocast=True))
    stock = step(case.stock(**ON_GPU), autocast=True)
    errors = [sum((g[n] - exact[n]).norm().item() for n in exact) for g in (gradients, stock)]
    assert 0 < errors[0] < 2 * errors[1]
    # In 16 bits, a whole layer attends with its own kernels too.
    assert launched == ops(name) | ({"decoder"} if name == "layer" and is_hopper(0) else set())


def test_a_quantised_load(cases, name):
    quantization = pytest.importorskip("torchao.quantization")

    def int8():  # a scale for each row, so merging changes no value
        return {"quantization_config": TorchAoConfig(quantization.Int8WeightOnlyConfig()), **ON_GPU}

    case = cases(name)
    model, stock = case.with_kernels(**int8()), case.stock(**int8())
    assert (logits(stock) - logits(case.stock())).abs().max() > 1e-3
    for tokens in (TOKENS, TOKENS[:1, :1]):
        found, launched = profiled(case, lambda tokens=tokens: logits(model, tokens))
        assert_close(found, logits(stock, tokens))
        assert launched == ops(name)


def test_layers_on_the_cpu_and_on_disk(cases, tmp_path, name):
    case = cases(name)
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0
    )
    device_map |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = case.with_kernels(device_map=device_map, offload_folder=tmp_path)
    found, launched = profiled(case, lambda: logits(model))
    assert_close(found, logits(case.stock()))
    # An offloaded child has to be called, so the attention's kernel can't take in its norms.
    assert launched == ({"rms_norm"} if name == "layer" else ops(name) - {"attention"})
