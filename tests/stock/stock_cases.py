"""A package of each recipe for a small model, and ways to compare it with the stock model."""

import copy
import functools
import re
from contextlib import contextmanager

import torch
from accuracy import DEVICE
from training.tiny_models import NORM_AND_MLP, TOKENS, Case, assert_close, write_checkpoint

import kernelgen
from kernelgen.compare.interpreter import Interpreter

CUBLAS = re.compile("nvjet|cublas|gemm")
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "qwen3": {},
    "llama": {},
    "olmo": {},
    "qwen3_moe": MIXTURE,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neox": {"hidden_dropout": 0.5},
    "starcoder2": {"residual_dropout": 0.5},
    "seed_oss": {"residual_dropout": 0.5, "attention_dropout": 0.0},
}


def new(name, **options):
    return functools.partial(kernelgen.new, name, **options)


RECIPES = {
    "decoder-layer": new("decoder-layer"),
    "rmsnorm": new("rmsnorm"),
    "stateless-norm": new("rmsnorm", stateless=True),
    "layernorm": new("layernorm"),
    "gated-mlp": new("gated-mlp"),
    "kept-mlp": new("gated-mlp", keep_projections=True),
    "stateless-mlp": new("gated-mlp", stateless=True),
    "attention": new("attention"),
    "rope": new("rope"),
    "norm-mlp": functools.partial(kernelgen.fuse, NORM_AND_MLP),
    "derived-chain": functools.partial(kernelgen.fuse, ["input_layernorm", "self_attn"]),
    "derived-mlp": new("my-mlp", replaces="MLP", merge=["gate_proj,up_proj=both"]),
    "derived-norm": new("my-norm", replaces="RMSNorm"),
    "fused-loss": new("fused-loss"),
    "moe-experts": new("moe-experts"),
}
OWN_MODELS = {"moe-experts": "qwen3_moe", "layernorm": "starcoder2"}


def write_case(root, recipe, model_type):
    checkpoint = write_checkpoint(root / "model", model_type, **MODELS[model_type])
    return Case(checkpoint, RECIPES[recipe](model=checkpoint, out=root / "project").root)


def load(case, **options):
    """The model with the kernels, and the stock one."""
    return case.from_pretrained(**options).to(DEVICE), case.stock(**options).to(DEVICE)


@torch.no_grad()
def decoded(model):
    """The logits of a prompt, and of enough single tokens that its steps are replayed."""
    tokens = TOKENS[:1].repeat(1, 2).to(DEVICE)
    outputs = [model.eval()(tokens[:, :2])]
    for index in range(2, 5):
        outputs.append(model(tokens[:, index : index + 1], cache=outputs[-1].cache))
    return torch.cat([output.logits for output in outputs], 1)


def trained(model):
    """The loss, and the gradient of a weight that no recipe moves."""
    tokens = TOKENS.to(DEVICE)
    model.zero_grad()
    torch.manual_seed(0)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss, model.get_input_embeddings().weight.grad


def results(model):
    return decoded(model), *trained(model.train())


def assert_as_stock(models, work=results):
    ours, theirs = map(work, models)
    assert_close(ours, theirs)
    return theirs


def shallow_copy(module, how):
    """Of the module and all in it, with twice the weights in place of those on another GPU."""
    twin = copy.copy(module) if how == "copy" else module._replicate_for_data_parallel()
    twin._modules = {name: shallow_copy(child, how) for name, child in module._modules.items()}
    twin._parameters = {}
    for name, weight in module._parameters.items():
        doubled = None if weight is None else 2 * weight
        if how == "copy":
            twin.register_parameter(name, None if weight is None else torch.nn.Parameter(doubled))
        else:
            setattr(twin, name, doubled)
    return twin


@contextmanager
def launches():
    """After the block, the list has the name of each Triton kernel that was launched in it."""
    names = []
    if DEVICE == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            yield names
            torch.cuda.synchronize()
        events = (event.name for event in profiler.events() if event.device_type.name == "CUDA")
        names += [name for name in events if name.isidentifier() and not CUBLAS.search(name)]
        return
    interpreter = Interpreter()
    with interpreter.installed():
        yield names
    names += [launch.name for launch in interpreter.launches]
