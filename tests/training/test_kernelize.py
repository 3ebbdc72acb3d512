"""One line gives a loaded model the kernels, in place."""

import copy
import logging

import peft
import pytest
import torch
from accelerate import dispatch_model
from kernels import get_local_kernel
from tiny_models import (
    TOKENS,
    Case,
    assert_close,
    card_config,
    launches,
    logits,
    tiny_tokenizer,
    write_checkpoint,
    write_default_package,
)
from transformers import AutoModel, AutoModelForSequenceClassification, pipeline

import kernelgen
from kernelgen.core.card import with_repo

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("drop-in")]


def kernelize(case, model):
    return get_local_kernel(case.project).kernelize(model)


def outline(model):
    return [(type(m), {**vars(m)}.keys(), [*map(id, m.parameters())]) for m in model.modules()]


def step(model):
    model.train().zero_grad()
    with launches() as launched:
        model(TOKENS, labels=TOKENS).loss.backward()
    return {n: p.grad for n, p in model.named_parameters() if p.grad is not None}, {*launched}


def test_it_matches_a_load_and_changes_no_other_model(cases, caplog):
    case = cases("trains")
    model, other = case.stock(), case.stock()
    parameters, before = [*model.parameters()], outline(other)
    with caplog.at_level(logging.WARNING, "kernels"):
        assert kernelize(case, model) is model
        (found, launched), (wanted, none) = step(model), step(other)
    assert_close(found, wanted)
    assert launched == step(case.from_pretrained())[1] and not none and not caplog.text
    assert [*map(id, model.parameters())] == [*map(id, parameters)] and outline(other) == before
    assert model.use_kernels and hasattr(model, "decode_graph")

    once = outline(model)
    assert outline(kernelize(case, model)) == once
    model.use_kernels = False
    assert not step(model)[1] and step(kernelize(case, model))[1] == launched


def test_the_cards_line_names_the_repo_that_it_is_pushed_to(cases, monkeypatch):
    case = cases("layer")
    card = with_repo((case.project / "CARD.md").read_text(), "tests/one-line", 3)
    code = card.split("```python")[2].partition("```")[0]
    assert 'get_kernel("tests/one-line", version=3,' in code
    monkeypatch.setenv("LOCAL_KERNELS", f"tests/one-line={case.project}")
    exec(code, {"model": (model := case.stock())})
    assert step(model)[1]


def test_an_adapter_and_a_hook_that_are_there_keep_working(cases):
    def tuned():
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = case.stock()
        model.model.layers[1].register_forward_hook(lambda module, args, y: -y)
        return peft.get_peft_model(model, lora)

    case = cases("trains")
    found, launched = step(kernelize(case, tuned()))
    assert_close(found, step(tuned())[0])
    assert launched


def test_an_offloaded_model(cases, tmp_path):
    case = cases("layer")
    places = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    model = kernelize(case, dispatch_model(case.stock(), places, offload_dir=tmp_path))
    with launches() as launched:
        assert_close(logits(model), logits(case.stock()))
    assert launched and "FusedLayerLayout" in model.model.layers[1]._old_forward.__qualname__


@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_any_head(cases, auto):
    stock = auto.from_pretrained(cases("trains").checkpoint, use_kernels=False, pad_token_id=0)
    model = kernelgen.kernelize(copy.deepcopy(stock), cases("trains").project)
    with launches() as launched:
        assert_close(model(TOKENS)[0], stock(TOKENS)[0])
    assert launched


def test_a_pipeline(cases):
    run = pipeline("text-generation", cases("layer").stock(), tokenizer=tiny_tokenizer())
    wanted = run("t5 t6", max_new_tokens=2, do_sample=False)
    with launches() as launched:
        assert kernelize(cases("layer"), run)("t5 t6", max_new_tokens=2, do_sample=False) == wanted
    assert launched


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        ("qwen3", "rmsnorm", {"stateless": True}),
        ("qwen3", "gated-mlp", {"keep_projections": True}),
        ("qwen3", "rope", {}),
        ("phi3", "attention", {}),
        ("stablelm", "layernorm", {"stateless": True}),
        ("qwen3_moe", None, {}),
    ],
)
def test_each_kind_of_kernel_that_keeps_the_names(kind, recipe, options, tmp_path):
    mixture = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    changes = {"phi3": {"pad_token_id": 0}, "qwen3_moe": mixture}.get(kind, {})
    case = Case(write_checkpoint(tmp_path / "model", kind, **changes), tmp_path / "kernel")
    if recipe is None:
        write_default_package(case.checkpoint, case.project)
    else:
        kernelgen.new(recipe, model=case.checkpoint, out=case.project, **options)
    found, launched = step(kernelgen.kernelize(case.stock(), case.project))
    assert_close(found, step(case.stock())[0])
    assert launched and launched == step(case.from_pretrained())[1]


def test_a_refusal_leaves_the_model_as_it_was(cases, tmp_path, monkeypatch):
    model = cases("layer").stock()
    llama = Case(write_checkpoint(tmp_path, "llama"), tmp_path).stock()
    before = outline(model), outline(llama)
    with pytest.raises(kernelgen.KernelgenError, match="moves weights") as refusal:
        kernelgen.kernelize(model, cases("fused").project)
    assert "KernelConfig(" in str(refusal.value)
    assert ".kernelize(" not in (cases("fused").project / "CARD.md").read_text()
    with pytest.raises(ValueError, match="LlamaForCausalLM has nothing that these kernels replace"):
        kernelize(cases("layer"), llama)
    layers = get_local_kernel(cases("trains").project).layers
    monkeypatch.setattr(layers, "add_loss_to_loaded", lambda *_: int("the last step fails"))
    with pytest.raises(ValueError, match="the last step fails"):
        kernelize(cases("trains"), model)
    assert (outline(model), outline(llama)) == before and not model.use_kernels


@pytest.mark.parametrize("route", ["kernelize", "model_init_kwargs"])
@pytest.mark.parametrize("trainer", ["SFT", "DPO", "GRPO"])
def test_a_step_of_trl(cases, trainer, route, monkeypatch, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    case, prompts = cases("trains"), {"prompt": ["t5 t6", "t8 t9"]}
    columns = {
        "SFT": {"text": ["t5 t6 t7", "t8 t9"]},
        "DPO": prompts | {"chosen": [" t3", " t4"], "rejected": [" t10", " t11"]},
        "GRPO": prompts,
    }[trainer]
    options = {"num_generations": 2, "max_completion_length": 3} if trainer == "GRPO" else {}
    options |= {"max_steps": 1, "per_device_train_batch_size": 2, "optim": "sgd", "use_cpu": True}
    options |= {"learning_rate": 1.0, "report_to": [], "save_strategy": "no", "bf16": False}

    def reward(completions, **_):
        return [float(text[1:].split()[0]) for text in completions]

    def trained(change, **loading):
        settings = getattr(trl, f"{trainer}Config")(tmp_path, model_init_kwargs=loading, **options)
        made = getattr(trl, f"{trainer}Trainer")(
            str(case.checkpoint),
            args=settings,
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tiny_tokenizer(),
            **{"reward_funcs": reward} if trainer == "GRPO" else {},
        )
        change(made.model)
        with launches() as launched:
            made.train()
        return made.model.state_dict(), launched

    wanted, _ = trained(id, use_kernels=False)
    if route == "kernelize":
        found, launched = trained(lambda model: kernelize(case, model), use_kernels=False)
    else:
        found, launched = trained(
            id, use_kernels=True, kernel_config=card_config(monkeypatch, case)
        )
    assert_close(found, wanted)
    assert "heads_backward" in launched
    assert not wanted["lm_head.weight"].equal(case.stock().lm_head.weight)


def test_sentence_transformers(cases, tmp_path):
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer
    case, texts = cases("trains"), ["t5 t6 t7", "t8"]
    case.stock().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    model = encoder(str(tmp_path), device="cpu", model_kwargs={"use_kernels": False})
    wanted = model.encode(texts)
    kernelize(case, model)
    with launches() as launched:
        assert_close(model.encode(texts), wanted)
    assert launched
