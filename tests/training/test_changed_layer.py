"""A layer's steps are replayed from tapes, and it still notices whatever is changed."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
from accuracy import DTYPES
from tiny_models import TOKENS, assert_close
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import DynamicCache, StaticCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("drop-in")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = DTYPES[-1]


@pytest.fixture(scope="module")
def loaded(cases):
    return cases("layer").with_kernels().to(DEVICE), cases("layer").stock().to(DEVICE)


@pytest.fixture
def both(loaded):
    return copy.deepcopy(loaded)


@torch.no_grad()
def decode(model, cache=None, rows=1, mask=None):
    cache = DynamicCache(config=model.config) if cache is None else cache
    steps = []
    for n, ids in enumerate(TOKENS[:rows, :3].to(DEVICE).split(1, dim=1), 1):
        seen = None if mask is None else mask[:, :n].to(DEVICE)
        steps.append(model(ids, attention_mask=seen, cache=cache).logits)
    return torch.cat(steps, 1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("static", [False, True])
def test_later_tokens_and_later_caches_match_stock(both, static, attention):
    def twice(model):
        model.set_attn_implementation(attention)
        caches = [StaticCache(model.config, 4) if static else None for _ in range(2)]
        return [decode(model, cache, 2, torch.tensor([[1, 0, 1], [1, 1, 0]])) for cache in caches]

    assert_close(*map(twice, both))


def step(model, tokens=TOKENS, autocast=False, **options):
    tokens = tokens.to(DEVICE)
    model.train().zero_grad()
    torch.manual_seed(0)
    with torch.autocast(DEVICE, HALF, enabled=autocast):
        loss = model(tokens, labels=tokens, **options).loss
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def with_dropout(model):
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5


def checkpointed(reentrant):
    return lambda model: model.to(HALF).gradient_checkpointing_enable({"use_reentrant": reentrant})


@pytest.mark.parametrize(
    ("prepare", "options"),
    [
        (nn.Module.float, {}),
        (nn.Module.float, {"autocast": True}),
        (lambda model: model.to(HALF), {"autocast": True, "use_cache": False}),
        (with_dropout, {"attention_mask": (TOKENS % 3 > 0).to(DEVICE)}),
        (checkpointed(reentrant=False), {}),
        (checkpointed(reentrant=True), {}),
    ],
)
def test_a_replayed_step_gives_a_first_ones_gradients(both, prepare, options):
    model = both[0]
    prepare(model)
    first = step(model, **options)
    assert len(first) == len([*model.parameters()])
    step(model, tokens=TOKENS.flip(1), **options)
    torch.testing.assert_close(step(model, **options), first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[0].requires_grad_(),
        lambda model: model.model.embed_tokens.requires_grad_(False),
        lambda model: model.model.layers[1].mlp.register_full_backward_hook(
            lambda _, dx, dy: (-dx[0],)
        ),
    ],
)
def test_a_change_between_steps_is_noticed(both, change):
    for model in both:
        model.model.layers[0].requires_grad_(False)
    before = step(both[0])
    for model in both:
        change(model)
    after = step(both[0])
    assert_close(after, step(both[1]))
    assert after.keys() != before.keys() or any((after[n] != before[n]).any() for n in after)


def negated(module, args, output):
    return -output if type(module) is nn.Linear else None


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def pruned(layer):
    for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
        linear.weight.data = linear.weight.data[:8]
    layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data[:, :8]


def with_new_hook_tables(layer):
    layer.mlp.up_proj._forward_hooks = type(layer._forward_hooks)()
    layer.mlp.up_proj.register_forward_hook(negated)


def like(weight, rows=slice(None)):
    return nn.Parameter(weight.detach()[:, rows].flip(0))


CHANGES = {
    "hook": lambda layer: layer.self_attn.v_proj.register_forward_hook(negated),
    "pre-hook": lambda layer: layer.mlp.register_forward_pre_hook(lambda _, args: -args[0]),
    "new hook tables": with_new_hook_tables,
    "child": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "swapped children": lambda layer: layer.mlp._modules.update(
        gate_proj=layer.mlp.up_proj, up_proj=layer.mlp.gate_proj
    ),
    "class": lambda layer: setattr(layer.mlp.up_proj, "__class__", Negated),
    "forward": lambda layer: setattr(layer.input_layernorm, "forward", torch.neg),
    "values": lambda layer: layer.mlp.up_proj.weight.data.neg_(),
    "weight": lambda layer: setattr(layer.mlp.up_proj, "weight", like(layer.mlp.up_proj.weight)),
    "bias": lambda layer: setattr(layer.mlp.down_proj, "bias", like(layer.mlp.down_proj.weight, 0)),
    "shape": pruned,
    "eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 1e-9),
    "adapter": lambda layer: peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), layer
    ),
}


@torch.no_grad()
def prefill(model):
    return torch.cat([model(TOKENS[:1, :n].to(DEVICE)).logits for n in (2, 3, 4)], 1)


@pytest.mark.parametrize("run", [decode, prefill])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(both, change, run):
    before = run(both[0])
    for model in both:
        torch.manual_seed(0)
        CHANGES[change](model.model.layers[0])
    after = run(both[0])
    assert_close(after, run(both[1]))
    assert (after - before).abs().max() > 0.01


def test_a_global_hook_is_noticed(both):
    decode(both[0])
    with register_module_forward_hook(negated):
        assert_close(*map(decode, both))


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_another_attention_function_is_noticed(both, name):
    def values_alone(module, q, k, v, *_, **__):
        return v[:, :, :1].repeat(1, 2, 1, 1).transpose(1, 2), None

    ALL_ATTENTION_FUNCTIONS["eager"] = values_alone
    try:
        before = decode(both[0])
        ALL_ATTENTION_FUNCTIONS[name] = values_alone
        for model in both:
            model.config._attn_implementation = name
        after = decode(both[0])
        assert_close(after, decode(both[1]))
        assert (after - before).abs().max() > 0.01
    finally:
        for key in {"eager", name}:
            del ALL_ATTENTION_FUNCTIONS[key]


def test_a_replaced_childs_weight_is_freed(both):
    decode(both[0])
    mlp = both[0].model.layers[0].mlp
    weight = weakref.ref(mlp.up_proj.weight)
    mlp.up_proj = nn.Identity()
    assert weight() is None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m.train()))])
def test_a_copy_replays_its_own_weights(both, clone):
    decode(both[0])
    copies = clone(both[0]).eval(), both[1]
    for model in copies:
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert_close(*map(decode, copies))
