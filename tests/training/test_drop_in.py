"""With what `optimize` writes, everything but the speed is as in the stock model."""

import copy
import json
import pickle
import sys
from collections import Counter
from dataclasses import replace

import peft
import pytest
import torch
from accelerate.utils.dataclasses import get_module_class_from_name
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, assert_close, logits
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import (
    AutoModel,
    ContinuousBatchingConfig,
    GenerationConfig,
    Trainer,
    TrainingArguments,
)
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("drop-in")]

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CHILDREN = [
    "input_layernorm",
    "post_attention_layernorm",
    "self_attn",
    "mlp",
    *(f"self_attn.{name}" for name in (*PROJECTIONS[:4], "q_norm", "k_norm")),
    *(f"mlp.{name}" for name in (*PROJECTIONS[4:], "act_fn")),
]


@pytest.fixture(scope="module")
def case(cases):
    return cases("layer")


@pytest.fixture(scope="module")
def loaded(case):
    return case.with_kernels(), case.stock()


@pytest.fixture
def both(loaded):
    return copy.deepcopy(loaded)


@pytest.fixture
def launched(loaded, monkeypatch):
    """Counts the package's launches, by kernel."""
    if torch.cuda.is_available():
        pytest.skip("these models are on the CPU, where a launch needs Triton's interpreter")
    package = type(loaded[0].model.layers[0]).__module__.rpartition(".")[0]
    launch = sys.modules[f"{package}._support.launch"]
    counts, run = Counter(), launch.Launch.__call__

    def counted(self, *args):
        counts[self.kernel.fn.__name__] += launch.recording.recorder is None  # which calls again
        run(self, *args)

    monkeypatch.setattr(launch.Launch, "__call__", counted)
    return counts


def gradients(model):
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def test_every_name_and_value_is_the_stock_one(loaded):
    model, stock = loaded
    assert list(dict(model.named_modules())) == list(dict(stock.named_modules()))
    assert list(dict(model.named_parameters())) == list(dict(stock.named_parameters()))
    assert list(model.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_token_takes_six_launches_in_a_layer(loaded, launched):
    assert_close(*(logits(model, TOKENS[:1, :1]) for model in loaded))
    in_a_layer = {"project_row": 4, "heads_forward": 1, "attend_span": 1}
    assert launched == {"rms_norm_forward": 1} | {name: 2 * n for name, n in in_a_layer.items()}


@pytest.mark.parametrize("trained_on", ["stock", "kernels"])
def test_a_lora_and_its_saved_modules_go_either_way_through_plain_peft(both, trained_on, tmp_path):
    source, target = both if trained_on == "kernels" else both[::-1]
    before = logits(target)
    saved = ["post_attention_layernorm", "q_norm"]
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=PROJECTIONS, modules_to_save=saved, init_lora_weights=False
    )
    source = peft.get_peft_model(source, config)
    for name, gradient in gradients(source).items():
        assert gradient.abs().max() > 0, name
        source.get_parameter(name).data -= 0.1 * gradient
    source.save_pretrained(tmp_path, save_embedding_layers=False)

    target = peft.PeftModel.from_pretrained(target, tmp_path, is_trainable=True)
    assert (logits(target) - before).abs().max() > 0.1
    assert_close(logits(target), logits(source))
    assert_close(gradients(target), gradients(source.zero_grad() or source))


def test_trainer_decays_the_same_weights(both, tmp_path):
    options = TrainingArguments(tmp_path, weight_decay=0.1, use_cpu=True, report_to=[])
    ours, theirs = (Trainer(m, options).get_decay_parameter_names(m) for m in both)
    assert ours == theirs
    assert "model.layers.0.mlp.gate_proj.weight" in ours


@pytest.mark.parametrize("path", CHILDREN)
def test_a_hook_sees_the_stock_values_and_its_result_is_used(both, path):
    def observe(model):
        seen = []

        def double(module, args, kwargs, output):
            first = output[0] if isinstance(output, tuple) else output
            seen.append((len(args), sorted(kwargs), args[:1], kwargs.get("hidden_states"), first))
            return (2 * first, *output[1:]) if isinstance(output, tuple) else 2 * first

        model.model.layers[0].get_submodule(path).register_forward_hook(double, with_kwargs=True)
        output = logits(model, TOKENS[:1, :2])
        ((count, names, *values),) = seen
        return (count, names), (values, output)

    (our_call, ours), (their_call, theirs) = map(observe, both)
    assert our_call == their_call
    assert_close(ours, theirs)


def test_a_global_hook_sees_every_module_in_the_stock_order(both):
    def observe(model):
        names, seen = {module: name for name, module in model.named_modules()}, []
        with register_module_forward_hook(lambda module, *_: seen.append(names.get(module))):
            logits(model)
        return [name for name in seen if name]

    ours, theirs = map(observe, both)
    assert ours == theirs
    assert {f"model.layers.1.{path}" for path in CHILDREN} <= set(ours)


def test_a_backward_hook_sees_the_stock_gradient(both):
    def observe(model):
        seen = []
        up = model.model.layers[0].mlp.up_proj
        up.register_full_backward_hook(lambda module, into, out_of: seen.append((into, out_of)))
        gradients(model)
        return seen[0]

    assert_close(*map(observe, both))


@pytest.mark.parametrize("path", ["input_layernorm", "mlp", "mlp.act_fn", "self_attn.k_norm"])
def test_a_replaced_child_is_the_one_that_runs(both, path):
    before = logits(both[0])
    for model in both:
        model.model.layers[0].set_submodule(path, nn.Tanh())
    assert_close(*map(logits, both))
    assert (logits(both[0]) - before).abs().max() > 0.01


def test_a_forward_that_is_bound_to_a_child_is_the_one_that_runs(both):
    for model in both:
        for child in (model.model.layers[0].mlp, model.model.layers[1].input_layernorm):
            child.forward = (lambda self, x: -x).__get__(child)
    assert_close(*map(logits, both))


def test_a_deep_copy_runs_the_kernels_on_its_own_weights(loaded, both, launched):
    before = logits(loaded[1])
    for model in both:
        model.model.layers[0].mlp.down_proj.weight.data.neg_()
    assert_close(*(logits(model, TOKENS[:1, :1]) for model in both))
    assert launched["project_row"] == 8
    assert_close(logits(loaded[0]), before)


def test_a_pickle_loads_in_a_process_that_has_the_package(both):
    assert_close(logits(pickle.loads(pickle.dumps(both[0].train()))), logits(both[1]))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("loader", ["with_kernels", "from_pretrained"])
def test_gradient_checkpointing_runs_each_layer_again(case, both, launched, loader, reentrant):
    model = getattr(case, loader)()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model), gradients(both[1]))
    assert launched["heads_forward"] == 2 * len(model.model.layers)


def test_hidden_states_and_attentions_are_recorded(both):
    for model in both:
        model.set_attn_implementation("eager")
    with torch.no_grad():
        ours, theirs = (m(TOKENS, output_hidden_states=True, output_attentions=True) for m in both)
    assert (len(ours.hidden_states), len(ours.attentions)) == (3, 2)
    assert_close((ours.hidden_states, ours.attentions), (theirs.hidden_states, theirs.attentions))


def test_recording_hidden_states_leaves_attention_fused(both, launched):
    with torch.no_grad():
        assert len(both[0](TOKENS, output_hidden_states=True).hidden_states) == 3
    assert launched["heads_forward"] == 2


def test_the_backbone_saves_as_the_stock_one(loaded, tmp_path):
    for name, model in zip(("ours", "theirs"), loaded, strict=True):
        model.model.save_pretrained(tmp_path / name, save_original_format=False)
    saved = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    _, info = AutoModel.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not info["missing_keys"]


def test_a_wrapping_policy_finds_the_layer_by_its_stock_name(loaded):
    model, stock = loaded
    assert model._no_split_modules == stock._no_split_modules
    assert get_module_class_from_name(model, "Qwen3DecoderLayer") is type(model.model.layers[0])


def test_continuous_batching_gives_the_stock_tokens(both, launched):
    config = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=0)
    small = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16, use_cuda_graph=False)
    prompts = [TOKENS[0].tolist(), TOKENS[1, :2].tolist()]

    def tokens(model):
        results = model.generate_batch(prompts, config, small, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    ours, theirs = map(tokens, both)
    assert ours == theirs
    assert list(map(len, ours)) == [3, 3]
    assert launched["heads_forward"]


def test_a_static_cache_gives_the_stock_tokens(both, launched):
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    assert torch.equal(*(model.generate(TOKENS, **options) for model in both))
    assert launched["attend_span"] == 4


@pytest.mark.parametrize("dequantize", [True, False])
def test_an_fp8_checkpoint_loads_computes_and_saves_as_in_stock(
    case, launched, dequantize, tmp_path, monkeypatch
):
    """The FP8 matmul needs a GPU and a kernel from the Hub, so PyTorch stands in for it."""
    weights = load_file(case.checkpoint / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.rand([n // 16 for n in weights[name].shape]) + 0.5
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((case.checkpoint / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": dequantize}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))

    def matmul(x, weight, scales, *_):
        return x @ (weight.float() * torch.kron(scales, torch.ones(16, 16))).T

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", matmul)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    quantised = replace(case, checkpoint=tmp_path)
    model, stock = quantised.with_kernels(), quantised.stock()
    down = model.model.layers[0].mlp.down_proj
    assert isinstance(down, finegrained_fp8.FP8Linear) != dequantize
    assert_close(logits(model, TOKENS[:1, :1]), logits(stock, TOKENS[:1, :1]))
    assert (launched["attend_span"], launched["project_row"]) == (2, 8 * dequantize)
    for name, saved in (("ours", model), ("theirs", stock)):
        saved.save_pretrained(tmp_path / name)
    ours, theirs = (tmp_path / name / "model.safetensors" for name in ("ours", "theirs"))
    assert ours.read_bytes() == theirs.read_bytes()
