"""A model with the fused loss, used in the ways that people train."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import convert_to_fp32
from loss_case import counting, gradients, write_loss_case
from tiny_models import TOKENS, Case, assert_close, write_checkpoint
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments
from transformers.loss.loss_utils import ForCausalLMLoss

import kernelgen
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import load_with_kernels
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.templates.package.loss import reference
from kernelgen.templates.package.loss.deferred import Deferred, HeadInput
from kernelgen.workflows.optimize import choose_kernels

pytestmark = pytest.mark.filterwarnings("ignore:Running PyTorch code")
thorough = pytest.mark.thorough
SWITCH = r"model\.fused_loss\.enabled = False"
LABELS = TOKENS.masked_fill(torch.tensor([[0, 1, 0, 0], [0, 0, 0, 1]]).bool(), -100)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return write_loss_case(tmp_path_factory.mktemp("loss"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def loaded(case):
    return case.with_kernels().train(), case.stock().train()


@pytest.fixture
def pair(loaded):
    """The model with the fused loss, and the stock one. Being deep copies tests that too."""
    return copy.deepcopy(loaded)


def step(model, **options):
    output = model(TOKENS, **{"labels": LABELS} | options)
    output[0].backward()
    return output[0], gradients(model)


def assert_same_step(model, stock, fused=True, run=step):
    with counting(model) as calls:
        assert_close(run(model), run(stock))
    assert len(calls) == fused


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_items_in_batch": 11, "shift_labels": TOKENS.flip(1)},
        {"labels": TOKENS, "ignore_index": TOKENS[0, 2].item(), "return_dict": False},
    ],
)
def test_a_step_has_the_stock_loss_and_gradients(pair, options):
    assert_same_step(*pair, run=lambda model: step(model, **options))


def test_labels_by_position(pair):
    assert_same_step(*pair, run=lambda model: model(TOKENS, None, None, None, None, LABELS).loss)


def test_no_label_at_all_gives_the_stock_nan_and_zero_gradients(pair):
    loss, found = step(pair[0], labels=torch.full_like(TOKENS, -100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in found.values())


def test_eval_generate_and_calls_without_labels_are_untouched(pair):
    model, stock = pair
    with counting(model) as calls:
        outputs = [model(TOKENS).logits, model.lm_head(torch.ones(1, 32))]
        outputs.append(model.eval()(TOKENS, labels=LABELS).logits)
        tokens = [m.eval().generate(TOKENS, max_new_tokens=2, do_sample=False) for m in pair]
    assert not calls
    assert {type(output) for output in outputs} == {torch.Tensor}
    assert torch.equal(outputs[-1], stock(TOKENS).logits)
    assert torch.equal(*tokens)


def test_the_switch_gives_the_stock_loss(pair):
    pair[0].fused_loss.enabled = False
    assert_same_step(*pair, fused=False)


def test_logits_that_are_read_have_the_stock_values_and_gradients(pair):
    class Square(torch.autograd.Function):  # as a user's own kernel would take them
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square()

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * ctx.saved_tensors[0]

    def run(model):
        output = convert_to_fp32(model(TOKENS, labels=LABELS))
        logits = output.logits
        (output.loss + logits[:, -1].logsumexp(-1).sum() + Square.apply(logits).mean()).backward()
        read = [torch.tensor(logits.tolist()), torch.from_numpy(logits.detach().numpy())]
        read += [pickle.loads(pickle.dumps(logits.detach())), torch.cat([logits, logits])]
        read.append(torch.from_dlpack(logits.detach()))
        return logits, read, logits.argmax(-1), gradients(model)

    assert_same_step(*pair, run=run)


@pytest.mark.parametrize("hold", [lambda x: x, torch.clone, lambda x: x.detach().double()])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_and_their_copies_can_be_read_after_the_optimizers_step(pair, hold, mode):
    def run(model):
        output = model(TOKENS, labels=LABELS)
        held = hold(output.logits)
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()
        with mode():
            metric = held.argmax(-1).eq(TOKENS).sum(), held.logsumexp(-1)
        return metric, held.detach().requires_grad_().square()

    assert_same_step(*pair, run=run)


def test_a_clone_outlives_any_change_to_the_head_and_other_logits_are_refused(pair):
    model, stock = pair
    clone = model(TOKENS, labels=LABELS).logits.detach().clone()
    logits = model(TOKENS, labels=LABELS).logits
    model.lm_head.weight.data.neg_()
    assert_close(clone, stock(TOKENS).logits)
    assert logits.shape == (2, 4, 384)
    with pytest.raises(RuntimeError, match=SWITCH):
        logits.argmax(-1)


def test_the_head_is_copied_only_while_someone_holds_the_logits(pair):
    def copies(run):
        with torch.profiler.profile(record_shapes=True) as profiler:
            run()
        clones = (event for event in profiler.events() if event.name == "aten::clone")
        return sum(event.input_shapes[0] == [384, 32] for event in clones)

    def holding():
        output = pair[0](TOKENS, labels=LABELS)
        output.loss.backward()

    assert copies(holding) == 1 + copies(lambda: pair[0](TOKENS, labels=LABELS).loss.backward())


@pytest.mark.parametrize(
    "ask",
    [
        lambda output: output.logits.register_hook(torch.neg),
        lambda output: output.logits.grad_fn.register_prehook(lambda grads: None),
        lambda output: output.logits.retain_grad(),
        lambda output: torch.autograd.grad(output.loss, output.logits, allow_unused=True),
        lambda output: output.loss.backward(inputs=[output.logits]) or output.logits.grad,
    ],
)
def test_asking_for_the_gradient_at_the_logits_names_the_switch(pair, ask):
    with pytest.raises(RuntimeError, match=SWITCH):
        ask(pair[0](TOKENS, labels=LABELS))
    pair[0].fused_loss.enabled = False
    ask(pair[0](TOKENS, labels=LABELS))


def test_a_change_in_place_shows_in_the_logits_and_not_in_an_earlier_copy(pair):
    def run(model):
        logits = model(TOKENS, labels=LABELS).logits.detach()
        copied = logits.clone()
        logits[..., 0] = 7
        return logits.mul_(2), logits.clone(), logits.double(), copied

    assert_same_step(*pair, run=run)


def test_logits_are_refused_once_their_input_has_changed_or_as_a_bare_pointer(pair):
    output = pair[0](TOKENS, labels=LABELS, output_hidden_states=True)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(output.logits.detach())
    output.hidden_states[-1].detach()[0, 0] += 1
    with pytest.raises(RuntimeError, match=SWITCH):
        output.logits.argmax(-1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
def test_the_logits_of_a_diverged_model_can_be_read(pair):
    pair[0].lm_head.weight.data[0] = torch.nan
    assert pair[0](TOKENS, labels=LABELS).logits[..., 0].isnan().all()


def own_loss(model):
    model.loss_function = lambda logits, labels, **kwargs: (
        ForCausalLMLoss(logits, labels, **kwargs) + logits.square().mean()
    )


def hooked_head(model):
    model.lm_head.register_forward_hook(lambda head, args, logits: logits.clamp(max=0.5))


@pytest.mark.parametrize("change", [own_loss, hooked_head])
def test_the_users_own_code_gets_real_logits(pair, change):
    for model in pair:
        change(model)
    assert_same_step(*pair, fused=False)


def test_a_hook_on_every_module_gets_real_logits(pair):
    def clamp(module, args, output):
        return output.clamp(max=0.5) if isinstance(output, torch.Tensor) else None

    with torch.nn.modules.module.register_module_forward_hook(clamp):
        assert_same_step(*pair, fused=False)


def test_the_stock_checkpoint_is_saved(case, pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / name).read_bytes() == (case.checkpoint / name).read_bytes()


def test_a_call_that_fails_leaves_nothing_behind(pair):
    model, _ = pair
    with pytest.raises(IndexError):
        model(TOKENS + 1000, labels=LABELS)
    assert type(model.lm_head(torch.ones(1, 32))) is torch.Tensor


def test_threads_keep_their_calls_apart(pair):
    model, stock = pair
    both_started = threading.Barrier(2, timeout=60)

    def meet(*_):
        both_started.wait()

    model.model.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool, counting(model) as calls:
        labelled, plain = pool.map(lambda labels: model(TOKENS, labels=labels), [LABELS, None])
    assert len(calls) == 1
    assert type(plain.logits) is torch.Tensor
    assert_close(labelled.loss, stock(TOKENS, labels=LABELS).loss)


def test_a_pickled_model_and_a_new_head_keep_the_fused_loss(pair):
    model, stock = pickle.loads(pickle.dumps(pair))
    head = torch.nn.Linear(32, 384)
    model.lm_head, stock.lm_head = head, copy.deepcopy(head)
    assert_same_step(model, stock)


@thorough
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(pair, reentrant):
    for model in pair:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(*pair)


@thorough
def test_autocast_with_a_scaled_loss(pair):
    def run(model, **autocast):
        model.zero_grad()
        with torch.autocast("cpu", torch.float16, **autocast):
            output = model(TOKENS, labels=LABELS)
        (1024 * output.loss).backward()
        return model.lm_head.weight.grad, output

    exact, _ = run(pair[1], enabled=False)
    (ours, output), (theirs, expected) = map(run, pair)
    assert 0 < (ours - exact).norm() < 2 * (theirs - exact).norm()
    assert output.loss.dtype == torch.float32
    assert torch.equal(output.logits, expected.logits)


@thorough
def test_a_compiled_model_is_one_graph_and_refuses_its_logits(pair):
    model, stock = pair
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    output = convert_to_fp32(compiled(TOKENS, labels=LABELS, use_cache=False))
    output.loss.backward()
    assert_close((output.loss, gradients(model)), step(stock))
    for read in (lambda x: x.argmax(-1), lambda x: x[0], lambda x: x == 0, torch.sum):
        with pytest.raises(RuntimeError, match=SWITCH):
            read(output.logits)


@thorough
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_lora(pair, options, fused):
    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    assert_same_step(*map(adapted, pair), fused=fused)


@thorough
def test_an_offloaded_head_gives_the_stock_loss(pair):
    cpu_offload(pair[0].lm_head, execution_device=torch.device("cpu"))
    assert pair[0].lm_head.weight.is_meta
    assert_same_step(*pair, False, lambda model: model(TOKENS, labels=LABELS).loss)


@thorough
def test_a_classifier_loads_with_the_package_and_keeps_its_own_loss(case):
    stock = AutoModelForSequenceClassification.from_pretrained(case.checkpoint, pad_token_id=0)
    model = load_with_kernels(
        type(stock), case.checkpoint, open_package(case.project), pad_token_id=0
    )
    model.load_state_dict(stock.state_dict())
    labels = torch.tensor([0, 1])
    assert_same_step(model.train(), stock.train(), False, lambda m: step(m, labels=labels))


def train(model, folder, steps, compute_loss_func=None, **options):
    """The loss of each step. Sequences differ in their counts of labels."""
    generator = torch.Generator().manual_seed(0)
    on_gpu = model.device.type == "cuda"
    sequences = torch.randint(3, 384, (12, 96 if on_gpu else 4), generator=generator)
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(len(ids)) < index % 4, -100)}
        for index, ids in enumerate(sequences)
    ]
    settings = TrainingArguments(
        folder,
        **{"max_steps": steps, "logging_steps": 1, "learning_rate": 3e-3} | options,
        per_device_train_batch_size=2 if on_gpu else 1,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=not on_gpu,
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=rows, compute_loss_func=compute_loss_func)
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def own_trainer_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")


@thorough
@pytest.mark.parametrize(
    ("options", "calls"),
    [({}, 6), ({"label_smoothing_factor": 0.1}, 0), ({"compute_loss_func": own_trainer_loss}, 0)],
)
def test_trainer_follows_the_stock_losses(pair, tmp_path, options, calls):
    with counting(pair[0]) as fused:
        assert_close(*(train(model, tmp_path, 3, **options) for model in pair))
    assert len(fused) == calls


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    """With every kernel that `optimize --train` chooses."""
    root = tmp_path_factory.mktemp("optimized")
    case = Case(root / "model", root / "project")
    sizes = {"num_hidden_layers": 1, "vocab_size": 16384}
    write_checkpoint(case.checkpoint, "qwen3", **sizes, tie_word_embeddings=True)
    empty = start_draft(find_destination(case.project, "all", ProjectOptions(case.checkpoint)))
    choose_kernels(empty, train=True, timed=False)[0].write()
    kernelgen.build(case.project)
    return case


@thorough
def test_the_loss_joins_the_other_kernels(optimized):
    model = optimized.with_kernels().train()
    assert type(model.model.layers[0]).__qualname__ == "FusedLayerLayout"
    assert_same_step(model, optimized.stock().train())


@pytest.mark.gpu
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_twenty_trainer_steps_through_the_kernels(optimized, tmp_path, lora, bf16):
    def losses(model):
        torch.manual_seed(0)
        if lora:
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
            model = peft.get_peft_model(model, config)
        return train(model.cuda(), tmp_path, 20, bf16=bf16, learning_rate=1e-2)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        found = losses(optimized.with_kernels())
    expected = losses(optimized.stock())
    launches = {event.key: event.count for event in profiler.key_averages()}
    print(f"\n{expected[0]:.3f} to {expected[-1]:.3f}, off by {(found - expected).abs().max():.1e}")
    assert launches["cross_entropy_rows"] == 20 * 2 * 2
    assert ("cross_entropy_columns" in launches) != lora
    assert expected[-1] < expected[0] - 0.1
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2 if bf16 else 1e-4)


@pytest.mark.parametrize(
    ("index", "stays_deferred"),
    [
        (np.s_[..., :-1, :], True),
        (np.s_[:, 1:], True),
        (np.s_[1:], True),
        (np.s_[:, ::2, :], True),
        (np.s_[..., :-1], False),
        (np.s_[:, :, 1:], False),
        (np.s_[:, -1], False),
        (np.s_[torch.tensor([1, 0])], False),
    ],
)
def test_a_slice_of_the_tokens_computes_no_logits(index, stays_deferred):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(shape, generator=generator) for shape in ((2, 4, 8), (11, 8)))
    deferred = F.linear(HeadInput(hidden, reference.linear_cross_entropy), weight, None)
    found, wanted = ((2 * logits)[index] for logits in (deferred, F.linear(hidden, weight)))
    assert isinstance(found, Deferred) is stays_deferred
    assert found.shape == wanted.shape
    found, wanted = (logits.reshape(-1, logits.size(-1)) for logits in (found, wanted))
    targets = torch.arange(len(wanted))
    torch.testing.assert_close(F.cross_entropy(found, targets), F.cross_entropy(wanted, targets))
    assert (isinstance(found, Deferred) and found.computed is None) is stays_deferred
