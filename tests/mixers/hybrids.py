"""Small hybrid models, with and without the decoder layer's kernel."""

import json

import torch
from accuracy import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import kernelgen
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import load_with_kernels
from kernelgen.model.nested import tensors_in

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_SIZES |= {"bos_token_id": 1, "eos_token_id": None}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 24}
_MAMBA |= {"mamba_chunk_size": 16}
_GAINS = {"ssm_in_multiplier": 1.25, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7]}
_NEMOTRON = {"hybrid_override_pattern": "ME*MEM", "num_hidden_layers": 6, "n_groups": 2}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 16, "chunk_size": 16}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 32}
KINDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | {"mlp_only_layers": [0, 1], "linear_conv_kernel_dim": 3},
    "olmo_hybrid": _DELTA | {"linear_allow_neg_eigval": True},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | _GAINS | {"mamba_d_ssm": 64, "head_dim": 8, "mamba_rms_norm": True},
    "nemotron_h": _NEMOTRON | {"n_routed_experts": 4, "moe_intermediate_size": 32, "head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}
TOKENS = torch.randint(3, 64, (2, 23), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def config_file(folder, kind, **changes):
    (folder / "config.json").write_text(
        json.dumps({"model_type": kind} | _SIZES | KINDS[kind] | changes)
    )
    return folder / "config.json"


def write(folder, kind):
    """A checkpoint in `folder`, and its project."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config_file(folder, kind)))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder)
    return kernelgen.new("decoder-layer", model=folder, out=folder / "layer").root


def load(folder, project):
    stock = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    kernelgen.build(project)
    kernel = load_with_kernels(type(stock), folder, open_package(project))
    return kernel.to(DEVICE), stock.to(DEVICE)


def mixer_of(model):
    return next(
        module
        for module in model.modules()
        if hasattr(module, "_kernel_funcs")
        and any("conv1d" in name for name in module._kernel_funcs)
    )


@torch.no_grad()
def in_pieces(model, sizes=(2, 9, 1, 1, 3, 1), cache=None, tokens=TOKENS):
    """Each piece's logits, and all that the cache then holds."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    pieces = tokens[:, : sum(sizes)].split(list(sizes), 1)
    logits = [model(ids, cache=cache, use_cache=True).logits for ids in pieces]
    return logits, tensors_in([vars(layer) for layer in cache.layers])


def gradients(model, tokens=TOKENS, **inputs):
    model.train().zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False, **inputs).loss
    loss.backward()
    return {n: p.grad for n, p in model.named_parameters() if p.grad is not None} | {"loss": loss}


def assert_same(both, action):
    found, wanted = map(action, both)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
