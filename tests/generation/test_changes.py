"""A graph runs no Python, so whatever has changed since its capture must be noticed."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accuracy import DEVICE
from graph_support import SAMPLED, WHOLE, assert_as_eager, eagerly, generate, prompt, tiny
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3 import modeling_qwen3

from kernelgen.templates.package import generation


def with_lora(model, **options):
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config).eval()


def first(model):
    return model.model.layers[0]


def negated(module, args, output):
    return -output if type(module) is nn.Linear else None


def new_weight(model):
    layer = first(model).mlp.up_proj
    layer.weight = nn.Parameter(-layer.weight.detach())


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = iter(range(10**6))

    def forward(self, x):
        return x * (1 + next(self.gains) % 10)


REPLAYED = {
    "values": lambda model: first(model).mlp.up_proj.weight.data.neg_(),
    "data": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.data.flip(0)),
    "weight": new_weight,
    "setting": lambda model: setattr(first(model).self_attn, "scaling", 1e-9),
    "config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "child": lambda model: setattr(first(model).mlp, "act_fn", nn.Tanh()),
}
EAGER = {
    "hook": lambda model: first(model).mlp.up_proj.register_forward_hook(negated),
    "pre-hook": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: -args[0]),
    "forward": lambda model: setattr(model.model.norm, "forward", torch.neg),
    "own module": lambda model: setattr(first(model).mlp, "act_fn", Fading()),
}


@pytest.mark.parametrize("name", REPLAYED | EAGER)
def test_a_change_between_calls(name):
    model = tiny()
    before = generate(model, **WHOLE).logits[0]
    (REPLAYED | EAGER)[name](model)
    assert not assert_as_eager(model, replayed=name in REPLAYED).logits[0].allclose(before)


@pytest.mark.parametrize("name", ["values", "data", "weight", "setting", "hook"])
def test_a_change_by_a_callback_in_the_middle_of_a_call(name):
    def logits(model):
        def criterion(input_ids, scores):
            if input_ids.shape[1] == 9:
                (REPLAYED | EAGER)[name](model)
            return input_ids[:, -1] < 0

        return generate(model, **WHOLE, stopping_criteria=[criterion]).logits

    with eagerly(eager := tiny()):
        wanted = logits(eager)
    torch.testing.assert_close(logits(model := tiny()), wanted, rtol=1e-4, atol=1e-4)
    assert model.decode_graph.replays


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_replaced_code_and_global_hooks_run_at_every_step(monkeypatch):
    model, stock = tiny(), ALL_ATTENTION_FUNCTIONS["sdpa"]
    generate(model)
    with register_module_forward_hook(negated):
        assert_as_eager(model, replayed=False)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_qwen3, "rotate_half", torch.neg)
        assert_as_eager(model, replayed=False)
    with monkeypatch.context() as patch:
        patch.setitem(
            ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda *a, **k: stock(*a, **k)
        )
        assert_as_eager(model, replayed=False)
    assert_as_eager(model)


def test_an_offloaded_model_runs_eagerly():
    model = cpu_offload(tiny(), torch.device(DEVICE))
    assert_as_eager(model, replayed=False)


def test_each_switch_of_an_adapter():
    model = with_lora(tiny())
    model.add_adapter("other", model.peft_config["default"])
    model.eval()
    seen = [assert_as_eager(model).logits[-1]]
    with model.disable_adapter():
        seen.append(assert_as_eager(model).logits[-1])
    model.set_adapter("other")
    seen.append(assert_as_eager(model).logits[-1])
    first(model.get_base_model()).mlp.up_proj.scaling["other"] *= 3
    seen.append(assert_as_eager(model).logits[-1])
    assert len({logits.sum().item() for logits in seen}) == 4
    model.merge_adapter()
    torch.testing.assert_close(assert_as_eager(model).logits[-1], seen[-1], rtol=1e-3, atol=1e-3)
    model.unmerge_adapter()
    assert_as_eager(model, adapter_names=["default", "other"], replayed=False)


@pytest.mark.parametrize("last", [3, 9])
def test_rollouts_in_training_mode_draw_the_same_dropout(last):
    model = with_lora(tiny(), lora_dropout=0.3).train()
    model.enable_input_require_grads()
    options = SAMPLED | prompt(1) | {"disable_compile": True}
    options["eos_token_id"] = generate(model, **options)[0, 5 + last].item()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        assert_as_eager(model, **options)
        model(**prompt()).logits.mean().backward()
        optimizer.step()


@pytest.mark.parametrize("wrapped", [False, True])
def test_autocast_casts_the_weights_that_are_there_now(wrapped):
    model, mixed = tiny(), torch.autocast(DEVICE, torch.bfloat16, enabled=not wrapped)
    generate(model)
    if wrapped:
        model = Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu").prepare(model)
        Accelerator().state._reset_state(True)
    script = {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)], **WHOLE}
    for _ in range(2):
        with mixed:
            found = generate(model, **script).logits[-1]
            assert model.decode_graph.replays
            with eagerly(model):
                wanted = generate(model, **script).logits[-1]
        assert found.bfloat16().float().equal(found)
        assert (found - wanted).norm() < 0.05 * wanted.norm()
        model.lm_head.weight.data.neg_()


def test_one_attribute_turns_it_off_and_frees_the_graphs():
    model = with_lora(tiny())
    generate(model)
    step = weakref.ref(model.decode_graph.shelf.steps[0])
    model.decode_graph.enabled = False
    assert step() is None
    assert_as_eager(model, **SAMPLED, replayed=False)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_decodes_with_its_own_weights(clone):
    model = tiny()
    before = generate(model, **WHOLE).logits[-1]
    other = clone(model)
    del model
    new_weight(other)
    assert not assert_as_eager(other).logits[-1].allclose(before)


def test_a_model_is_freed_without_the_collector():
    model = tiny()
    generate(model, **SAMPLED)
    alive = weakref.ref(model.lm_head.weight), weakref.ref(model.decode_graph.shelf.steps[0])
    gc.collect()  # the stand-in for a graph leaves cycles
    gc.disable()
    try:
        del model
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def test_a_large_limit_reserves_nothing_ahead():
    model = tiny()
    ends = [lambda input_ids, scores: input_ids[:, -1] * 0 + input_ids.shape[1] > 12]
    assert_as_eager(model, max_new_tokens=10**9, stopping_criteria=ends)
    assert model.decode_graph.shelf.steps[0].fixed.room.end == 512


def test_what_stays_held_is_bounded(monkeypatch):
    model = tiny()
    generate(model)
    shelf = model.decode_graph.shelf
    limit = shelf.graphs.nbytes + 3 * shelf.steps[0].nbytes
    monkeypatch.setattr(generation.step, "MOST_BYTES", limit)
    for batch in (3, 4, 2, 1):
        generate(model, **prompt(batch))
        assert sum(step.nbytes for step in shelf.steps) + shelf.graphs.nbytes <= limit
    assert [len(step.logits) for step in shelf.steps] == [1, 2]


def test_a_call_inside_a_call_has_its_own_step():
    model, inner = tiny(), []
    wanted = generate(model, **prompt(seed=1))

    def criterion(input_ids, scores):
        if input_ids.shape[1] == 9:
            inner.append(model.generate(**prompt(seed=1), max_new_tokens=10))
        return input_ids[:, -1] < 0

    assert_as_eager(model, stopping_criteria=[criterion])
    assert inner[-1].equal(wanted)


def test_another_version_of_the_loop_is_left_alone(monkeypatch):
    monkeypatch.setattr(generation.loop, "_LOOP_NAMES", {"a_name_that_it_lacks"})
    assert_as_eager(tiny(), **SAMPLED, replayed=False)


@pytest.mark.gpu
@pytest.mark.usefixtures("small_rooms")
def test_threads_decode_and_sample_while_others_capture():
    model, prompts = tiny(), [prompt(1 + n % 3, 4 + n, n) for n in range(12)]
    with eagerly(model):
        wanted = [model.generate(**p, max_new_tokens=24).tolist() for p in prompts]

    def call(inputs):
        return model.generate(**inputs, max_new_tokens=24, do_sample=True, top_k=1).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(call, prompts)] == wanted
    assert model.decode_graph.shelf.steps and not model.decode_graph.shelf.failures


@pytest.mark.gpu
def test_a_graph_outlives_the_workspaces_that_torch_compile_frees():
    model = tiny(hidden_size=1024, vocab_size=151_936, attention_bias=True).bfloat16()
    wanted = generate(model, **prompt(1))
    compiled = torch.compile(torch.mm, mode="reduce-overhead")
    for _ in range(3):
        compiled(*torch.ones(2, 8, 8, device=DEVICE))
    torch.cuda.empty_cache()
    assert generate(model, **prompt(1)).equal(wanted) and model.decode_graph.replays == 9


@pytest.mark.gpu
def test_a_trainer_gets_its_memory_back():
    model = tiny(head_dim=128, num_attention_heads=8, num_key_value_heads=8, vocab_size=150_000)
    with eagerly(model):
        generate(model)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in (1, 8, 64, 256, 2, 16, 3):
        generate(model, **prompt(batch, 200), **SAMPLED)
        assert model.decode_graph.replays
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - before <= 256 * 2**20
