"""PEFT's LoRA runs in a whole layer's kernels, and gives what it gives on the stock model."""

import copy
import functools
from collections import Counter
from importlib.util import find_spec

import peft
import pytest
import torch
from accuracy import DEVICE, HALF
from peft.tuners.lora import Linear as LoraLinear
from tiny_models import TOKENS, assert_close, logits, tiny_tokenizer
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("lora-in-layer")]

MIXED = {"rank_pattern": {"k_proj": 3, "up_proj": 20}, "alpha_pattern": {"v_proj": 1, "o_proj": 5}}


@pytest.fixture(scope="module")
def loaded(cases):
    return cases("layer").with_kernels().to(DEVICE), cases("layer").stock().to(DEVICE)


@pytest.fixture
def both(loaded):
    return copy.deepcopy(loaded)


def config(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)


def adapted(models, **options):
    def adapt(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config(**options))

    return [*map(adapt, models)]


def step(model, autocast=False):
    """The loss, the gradients, and where the random stream has got to."""
    tokens = TOKENS.to(DEVICE)
    model.train().zero_grad()
    torch.manual_seed(1)
    with torch.autocast(DEVICE, HALF, enabled=autocast):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach(), "next draw": torch.rand(4, device=DEVICE)}


def operations(action):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        action()
    return Counter(event.name for event in profiler.events())


def is_fused(model):
    """Whether a step is made of the layer's own nodes, with none of PEFT's scalings."""
    counts = operations(lambda: step(model))
    return counts["BranchBackward"] == 6 and not counts["MulBackward0"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0]},
        {"target_modules": ["o_proj", "gate_proj", "down_proj"], "use_rslora": True},
        MIXED,
        MIXED | {"lora_dropout": 0.3},
    ],
    ids=str,
)
def test_it_has_pefts_logits_gradients_and_random_stream(both, options):
    model, stock = adapted(both, **options)
    for tokens in (TOKENS, TOKENS[:1, :1]):
        assert_close(logits(model, tokens), logits(stock, tokens))
    for _ in range(2):  # the second is replayed
        assert_close(step(model), step(stock))
    model.enable_input_require_grads()
    assert is_fused(model) and not is_fused(stock)


def test_the_base_weights_may_train_too(both):
    model, stock = (model.requires_grad_() for model in adapted(both))
    assert_close(step(model), step(stock))


def test_a_frozen_a_gets_no_gradient(both):
    model, stock = adapted(both)
    for name, weight in (*model.named_parameters(), *stock.named_parameters()):
        weight.requires_grad_("lora_B" in name)
    assert_close(step(model), step(stock))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_twice(both, reentrant):
    model, stock = adapted(both, lora_dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(model), step(stock))


def test_selective_checkpointing_gets_its_matmuls_back_unchanged(both):
    def policy(_, op, *args, **kwargs):
        is_matmul = op is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if is_matmul else CheckpointPolicy.PREFER_RECOMPUTE

    model, stock = adapted(both)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    for layer in model.get_decoder().layers:
        layer.forward = functools.partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=contexts
        )
    assert_close(step(model), step(stock))


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_a_second_derivative_through_a_checkpoint(both):
    def second(model):
        layer, x = model.get_decoder().layers[0], embedded.clone().requires_grad_()
        angles = model.get_decoder().rotary_emb(x, torch.arange(4, device=DEVICE)[None])
        y = checkpoint(layer, x, position_embeddings=angles, use_reentrant=False)
        (dx,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), layer.mlp.up_proj.lora_A["default"].weight)

    embedded = both[1].get_input_embeddings()(TOKENS.to(DEVICE)).detach()
    for model in both:
        model.set_attn_implementation("eager")
    assert_close(*map(second, adapted(both)))


@pytest.mark.parametrize(
    ("weights", "adapter", "autocast"),
    [
        (HALF, torch.float32, True),
        (HALF, torch.float32, False),
        (HALF, HALF, False),
        (torch.float32, torch.float32, True),
        (torch.float32, None, True),
    ],
    ids=str,
)
def test_mixed_precision_is_fused_and_as_near_to_float32_as_stock(both, weights, adapter, autocast):
    model, stock = adapted(both) if adapter else both
    exact = step(copy.deepcopy(stock))
    for name, weight in (*model.named_parameters(), *stock.named_parameters()):
        weight.data = weight.data.to(adapter if "lora_" in name else weights)
    ours, theirs = step(model, autocast), step(stock, autocast)
    assert {n: t.dtype for n, t in ours.items()} == {n: t.dtype for n, t in theirs.items()}
    errors = [sum((found[n] - exact[n]).norm() for n in exact) for found in (ours, theirs)]
    assert 0 < errors[0] < 1.5 * errors[1]
    assert operations(lambda: step(model, autocast))["BranchBackward"] == 6


def test_a_step_keeps_little_more_than_the_frozen_model(both):
    def kept(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        model.enable_input_require_grads()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(TOKENS.to(DEVICE), use_cache=False)
        weights = {weight.data_ptr() for weight in model.parameters()}
        return sum(t.untyped_storage().nbytes() for at, t in storages.items() if at not in weights)

    floor = kept(both[0].requires_grad_(False))
    between_a_and_b = 2 * 7 * TOKENS.numel() * 8 * 4  # layers, projections, tokens, rank, bytes
    assert kept(adapted(both)[0]) == floor + between_a_and_b


def test_each_switch_counts_at_the_next_call(both):
    def states(model):
        torch.manual_seed(2)
        model.add_adapter("other", config(r=4, target_modules=["q_proj", "down_proj"]))
        yield logits(model)
        with model.disable_adapter():
            yield logits(model)
        model.set_adapter("other")
        yield logits(model)
        model.base_model.set_adapter(["default", "other"])
        yield logits(model)
        model.set_adapter("default")
        model.get_decoder().layers[1].mlp.up_proj.set_scale("default", 3)
        yield logits(model)
        model.merge_adapter()
        yield logits(model)
        with model.disable_adapter():  # which unmerges
            yield logits(model)
        yield logits(model)
        yield model(TOKENS.to(DEVICE), adapter_names=["other", "__base__"]).logits.cpu()
        yield logits(model.merge_and_unload())

    ours, theirs = ([*states(model)] for model in adapted(both))
    assert_close(ours, theirs)
    assert not any(theirs[n].allclose(theirs[n + 1], atol=0.01) for n in (0, 1, 2, 3, 5, 6, 7, 8))


def hook(path):
    def change(model):
        layer = model.get_decoder().layers[0].get_submodule(path)
        layer.register_forward_hook(lambda _, __, y: 2 * y)

    return change


@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"use_dora": True}, None),
        ({"lora_bias": True, "init_lora_weights": True}, None),
        ({"lora_dropout": 1.0}, None),
        *[
            ({}, hook(f"mlp.up_proj{path}"))
            for path in ["", ".base_layer", ".lora_A.default", ".lora_B.default"]
        ],
        ({}, hook("self_attn.o_proj.lora_dropout.default")),
    ],
)
def test_any_other_lora_is_called(both, options, change):
    model, stock = adapted(both, **options)
    for one in (model, stock) if change else ():
        change(one)
    assert_close(step(model), step(stock))
    assert not is_fused(model)


def test_layers_that_the_kernels_decline_still_draw_pefts_dropout(both):
    model, stock = adapted(both, lora_dropout=0.3)
    for one in (model, stock):  # as in Whisper, only some of q, k and v have a bias
        base = one.get_decoder().layers[0].self_attn.q_proj.base_layer
        base.bias = torch.nn.Parameter(torch.ones(base.out_features, device=DEVICE))
    assert_close(step(model), step(stock))


def test_a_compiled_model_calls_its_lora_in_one_graph(both):
    model, stock = adapted(both)
    torch.compiler.reset()
    compiled = torch.compile(model.get_base_model(), backend="aot_eager", fullgraph=True)
    assert_close([*step(compiled).values()], [*step(stock).values()])


def test_a_patched_lora_class_is_called(both, monkeypatch):
    model, stock = adapted(both)
    before, forward = logits(model), LoraLinear.forward
    monkeypatch.setattr(LoraLinear, "forward", functools.wraps(forward)(lambda *a: -forward(*a)))
    assert_close(logits(model), logits(stock))
    assert not logits(model).allclose(before)


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
@pytest.mark.parametrize("trainer", ["SFT", "GRPO"])
def test_trl_follows_the_stock_losses_and_plain_peft_loads_the_adapter(both, trainer, tmp_path):
    import trl
    from datasets import Dataset

    def train(model, folder):
        shared = {"logging_steps": 1, "learning_rate": 0.1, "optim": "sgd", "bf16": False}
        shared |= {"report_to": [], "save_strategy": "no", "use_cpu": DEVICE == "cpu"}
        shared |= {"per_device_train_batch_size": 2, "output_dir": str(folder)}
        texts = [" ".join(f"t{5 + n * k % 300}" for k in range(2 + n % 4)) for n in range(8)]
        if trainer == "SFT":
            arguments = {"args": trl.SFTConfig(max_steps=20, **shared)}
        else:
            sizes = {"max_steps": 3, "num_generations": 2, "max_completion_length": 5, "beta": 0.1}
            arguments = {"args": trl.GRPOConfig(**sizes, **shared), "reward_funcs": lengths}
        torch.manual_seed(0)
        run = getattr(trl, f"{trainer}Trainer")(
            model,
            **arguments,
            train_dataset=Dataset.from_dict({"text" if trainer == "SFT" else "prompt": texts}),
            processing_class=tiny_tokenizer(),
            peft_config=config(task_type="CAUSAL_LM", lora_dropout=0.05),
        )
        run.train()
        run.save_model()
        history = [[e["loss"], e["grad_norm"]] for e in run.state.log_history if "loss" in e]
        return torch.tensor(history), run.model

    def lengths(completions, **_):
        return [float(sum(map(ord, text))) for text in completions]

    plain = copy.deepcopy(both[1])
    ours, model = train(both[0], tmp_path / "ours")
    theirs, stock = train(both[1], tmp_path / "stock")
    assert len(ours) == (20 if trainer == "SFT" else 3) and is_fused(model)
    assert_close(ours, theirs)
    assert_close(logits(peft.PeftModel.from_pretrained(plain, tmp_path / "ours")), logits(stock))
