"""Checkpoints that the real libraries quantised are read in place, and behave as in stock."""

import copy
import shutil
import sys
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

import peft
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accuracy import DEVICE, HALF
from test_lora_in_layer import adapted, config, is_fused, operations, step
from tiny_models import (
    TOKENS,
    card_config,
    launches,
    logits,
    tiny_tokenizer,
    write_checkpoint,
    write_default_package,
)
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, CompressedTensorsConfig
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

import kernelgen
from kernelgen.compare.checkpoints import differences, read_checkpoint
from kernelgen.compare.quantised import (
    dequantised,
    with_bitsandbytes,
    with_compressed_tensors,
    with_transformers,
)
from kernelgen.compat.quantisers import computing_in, fp8_anywhere
from kernelgen.plan import graphing

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("quantized")]

SIZES = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32, "pad_token_id": 0}
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "phi3": {},  # whose projections are merged
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 2},
}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
FP8 = {"type": "float", "num_bits": 8}
READ = {
    "nf4": partial(with_bitsandbytes, quant_type="nf4", use_double_quant=True),
    "fp4": with_bitsandbytes,
    "nf4 for FSDP": partial(with_bitsandbytes, quant_type="nf4", quant_storage="float32"),
    "w4a16": partial(with_compressed_tensors, **INT4),
    "w4a16 by channel": partial(
        with_compressed_tensors, type="int", num_bits=4, strategy="channel"
    ),
    "fp8 by channel": partial(with_compressed_tensors, **FP8, strategy="channel"),
    "fp8 by tensor": partial(with_compressed_tensors, **FP8, strategy="tensor"),
    "fp8 by block": partial(
        with_compressed_tensors, **FP8, strategy="block", block_structure=[64, 32]
    ),
    "fp8 dynamic": partial(
        with_compressed_tensors,
        **FP8,
        strategy="channel",
        inputs={**FP8, "strategy": "token", "dynamic": True},
    ),
    "block": partial(with_transformers, weight_block_size=(32, 64)),
    "block but k": partial(
        with_transformers, weight_block_size=(32, 32), modules_to_not_convert=["k_proj", "lm_head"]
    ),
    "block ue8m0": partial(with_transformers, weight_block_size=(32, 32), scale_fmt="ue8m0"),
}
UNREAD = {
    "zero points": partial(with_compressed_tensors, **INT4, symmetric=False),
    "int8": partial(with_compressed_tensors, **INT4 | {"num_bits": 8}),
    "small groups": partial(with_compressed_tensors, **INT4 | {"group_size": 16}),
}
MAIN = ["nf4", "w4a16", "fp8 by channel", "block"]


@pytest.fixture(autouse=True)
def _fp8():
    with fp8_anywhere():
        yield


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """A case for each scheme and model. One package reads all the formats."""
    root = tmp_path_factory.mktemp("quantized")

    @cache
    def plain(model):
        checkpoint = write_checkpoint(root / model, model, **SIZES | MODELS[model])
        out = root / f"{model}-kernels".replace("_", "-")
        return write_default_package(checkpoint, out, formats=("nf4", "w4a16", "fp8"))

    @cache
    def case(scheme, model="llama"):
        (READ | UNREAD)[scheme](plain(model).stock, root / f"{model} {scheme}")
        return replace(plain(model), checkpoint=root / f"{model} {scheme}")

    return case


def ours(case, dtype=torch.float32, **options):
    return computing_in(case.with_kernels(dtype=dtype, device_map=DEVICE, **options), dtype)


def stock(case, dtype=torch.float32):
    return computing_in(case.stock(dtype=dtype, device_map=DEVICE), dtype)


def dense(case):
    method = case.stock().config.quantization_config.quant_method
    return dequantised(partial(case.stock, device_map=DEVICE), method)


def assert_near(got, exact):
    """Float32's rounding moves these results by 1e-5 of the largest, and a fault by over 1e-2."""
    assert (got - exact).abs().max() <= 1e-4 * exact.abs().max()


def is_packed(model):
    weights = model.model.layers[0].self_attn.o_proj.parameters()
    return all(w.nbytes <= 128 * 128 for w in weights)


@pytest.mark.parametrize(
    ("scheme", "model"),
    [
        *((scheme, "llama") for scheme in READ),
        ("nf4", "phi3"),
        ("w4a16", "phi3"),
        ("block", "qwen3_moe"),
    ],
)
def test_it_has_the_dequantised_logits_and_saves_back_bit_for_bit(
    quantised, scheme, model, tmp_path
):
    case = quantised(scheme, model)
    fused, exact = ours(case), dense(case)
    witnesses = [exact] if scheme.startswith(("block", "fp8 dynamic")) else [exact, stock(case)]
    for tokens in (TOKENS, TOKENS[:1, :1]):
        found = logits(fused, tokens)
        for witness in witnesses:
            assert_near(found, logits(witness, tokens))
    assert is_packed(fused)
    # Stock can't save a loaded bitsandbytes checkpoint otherwise, and ours have merged experts.
    is_plain = model != "qwen3_moe" and not getattr(fused, "is_loaded_in_4bit", False)
    fused.save_pretrained(tmp_path, save_original_format=is_plain)
    assert not differences(read_checkpoint(tmp_path), read_checkpoint(case.checkpoint))


@pytest.mark.parametrize("scheme", MAIN)
def test_16_bits_are_as_near_as_the_dequantised_model(quantised, scheme):
    case = quantised(scheme)
    fused, exact = ours(case, HALF), dense(case)
    rounded = copy.deepcopy(exact)
    for weight in rounded.parameters():
        weight.data = weight.data.to(HALF)
    for shape in ((1, 1), (3, 1), (2, 20), (2, 150)):
        tokens = torch.randint(3, 384, shape, generator=torch.Generator().manual_seed(0))
        truth = logits(exact, tokens)
        errors = [(logits(model, tokens) - truth).norm() for model in (fused, rounded)]
        assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("scheme", MAIN)
@pytest.mark.parametrize(
    ("dtype", "tokens", "kernel"),
    [(HALF, 1, "packed_row"), (HALF, 16, "packed_rows"), (torch.float32, 5, "unpack_weights")],
)
def test_the_kernels_read_the_bytes(quantised, scheme, dtype, tokens, kernel):
    fused = ours(quantised(scheme), dtype)
    with launches() as names:
        logits(fused, torch.ones(tokens, 1, dtype=torch.long))
    count = 10 if kernel == "unpack_weights" else 8  # cuBLAS takes gate and up one at a time
    assert [name for name in names if "pack" in name or "project" in name] == [kernel] * count


def test_fp8_experts_go_through_the_experts_kernels(quantised):
    fused = ours(quantised("block", "qwen3_moe"))
    with launches() as names:
        logits(fused, TOKENS[:1, :1]), logits(fused)
    assert (names.count("packed_slots"), names.count("multiply_rows")) == (4, 4)


@pytest.mark.parametrize(
    ("scheme", "model"),
    [*((s, "llama") for s in MAIN), pytest.param("block", "qwen3_moe", marks=pytest.mark.gpu)],
)
def test_generate_replays_a_graph_from_its_first_call(quantised, scheme, model):
    case = quantised(scheme, model)
    fused, prompt = ours(case), {"input_ids": TOKENS[:1].to(DEVICE)}
    generation = sys.modules[type(fused.decode_graph).__module__]
    with graphing.in_small_rooms(generation, DEVICE):
        found = graphing.generated(fused, prompt)
    assert not graphing.not_replayed(fused) and is_packed(fused)
    for name, wanted in graphing.generated(dense(case), prompt).items():
        assert_near(found[name], wanted)


def test_a_layer_left_in_16_bits_leaves_its_neighbours_read(quantised):
    case = quantised("block but k")
    fused = ours(case)
    with launches() as names:
        found = logits(fused, TOKENS[:1, :1])
    assert (names.count("packed_row"), names.count("project_row")) == (10, 2)
    assert_near(found, logits(dense(case), TOKENS[:1, :1]))


@pytest.mark.parametrize("scheme", UNREAD)
def test_another_scheme_runs_as_in_stock_and_scan_says_so(quantised, scheme):
    case = quantised(scheme)
    fused = ours(case)
    assert_near(logits(fused), logits(stock(case)))
    assert not is_packed(fused)
    if scheme == "zero points":
        assert (
            "with zero points, which the kernels don't"
            in kernelgen.scan(case.checkpoint).quantization
        )


def test_update_keeps_the_formats_that_were_asked_for(quantised):
    project = quantised("nf4").project
    assert 'quantized = ["nf4", "w4a16", "fp8"]' in (project / "kernelgen.toml").read_text()
    assert not kernelgen.update(project, dry_run=True).changed


def test_update_adds_a_format_that_the_manifest_asks_for(cases, tmp_path):
    project = shutil.copytree(cases("layer").project, tmp_path / "project")
    manifest, entry = project / "kernelgen.toml", 'replaces = "Qwen3DecoderLayer"'
    manifest.write_text(manifest.read_text().replace(entry, f'{entry}, quantized = [" NF4"]'))
    kernelgen.update(project)
    (found,) = kernelgen.check(project, only=["quantized"]).checks
    assert found.status == "passed" and "NF4, nested; FP4;" in found.detail


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("nf4_kernel", "interleave(high, low)", "interleave(low, high)"),
        ("tile_kernel", "n // PACKED.ROWS * GROUPS", "n // PACKED.ROWS // 2 * GROUPS"),
        ("compressed", "if all(layers", "if not all(layers"),
    ],
)
def test_check_catches_a_planted_fault(quantised, tmp_path, file, right, wrong):
    project = shutil.copytree(quantised("nf4").project, tmp_path / "planted")
    (path,) = project.glob(f"torch-ext/*/quantized/{file}.py")
    path.write_text(path.read_text().replace(right, wrong))
    (found,) = kernelgen.check(project, only=["quantized"]).checks
    assert found.status == "failed"


@pytest.mark.parametrize(("scheme", "format"), [("nf4", "nf4"), ("fp8 dynamic", "fp8")])
def test_a_checkpoint_selects_its_own_format(quantised, tmp_path, scheme, format):
    case = write_default_package(quantised(scheme).checkpoint, tmp_path / "own")
    shipped = {path.stem for path in case.project.glob("torch-ext/*/quantized/*.py")}
    assert not kernelgen.update(case.project, dry_run=True).changed
    assert shipped & {"nf4", "w4a16", "fp8"} == {format}
    report = kernelgen.check(
        case.project, model=case.checkpoint, only=["quantized", "real-weights"]
    )
    assert [check.status for check in report.checks] == ["passed", "passed"]


@pytest.mark.parametrize("scheme", ["nf4", "w4a16"])
def test_kernelize_takes_a_model_that_is_loaded(quantised, scheme):
    case = quantised(scheme)
    model = stock(case)
    kernelgen.kernelize(model, kernel=case.project)
    assert_near(logits(model), logits(stock(case)))
    assert is_packed(model)


def test_a_model_that_is_quantised_as_it_loads(quantised, monkeypatch):
    case = quantised("nf4")
    plain = replace(case, checkpoint=case.checkpoint.with_name("llama"))
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": DEVICE}
    by_the_card = {"use_kernels": True, "kernel_config": card_config(monkeypatch, case)}
    wanted = logits(computing_in(plain.stock(**options), torch.float32), TOKENS[:1, :1])
    for fused in (
        plain.from_pretrained(**options),
        AutoModelForCausalLM.from_pretrained(plain.checkpoint, **options, **by_the_card),
    ):
        with launches() as names:
            assert_near(logits(fused, TOKENS[:1, :1]), wanted)
        assert names.count("packed_row") == 8


def test_layers_for_optimized_inference_are_read_too(quantised, monkeypatch):
    def on_any_device(quantiser, **_):
        quantiser.use_fp8_kernel = quantiser.quantization_config.use_optimized_inference

    monkeypatch.setattr(CompressedTensorsHfQuantizer, "validate_environment", on_any_device)
    case = quantised("fp8 dynamic")
    fused = ours(case, quantization_config=CompressedTensorsConfig(use_optimized_inference=True))
    assert type(fused.model.layers[0].mlp.up_proj).__name__ == "CompressedTensorsFP8Linear"
    for tokens in (TOKENS, TOKENS[:1, :1]):  # its own matmul would round the inputs
        assert_near(logits(fused, tokens), logits(dense(case), tokens))


def test_accelerates_hooks_leave_a_model_packed_until_it_must_unpack(quantised):
    case = quantised("w4a16")
    model, wanted = stock(case), logits(stock(case))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            add_hook_to_module(layer, AlignDevicesHook(DEVICE))
    kernelgen.kernelize(model, kernel=case.project)
    assert_near(logits(model), wanted)
    assert is_packed(model)
    assert model.model.layers[0].mlp.up_proj.weight.shape == (192, 128)
    assert_near(logits(model), wanted)


@pytest.mark.parametrize("scheme", ["w4a16", "fp8 by channel"])
@pytest.mark.parametrize("need", ["weight", "no kernels", "hook", "copy"])
def test_a_packed_model_unpacks_only_for_what_needs_it(quantised, scheme, need):
    case = quantised(scheme)
    fused, theirs = ours(case), stock(case)
    wanted, _ = logits(theirs), logits(fused)
    layer = fused.model.layers[0].mlp.up_proj
    if need == "weight":
        assert torch.equal(layer.weight, theirs.model.layers[0].mlp.up_proj.weight)
    elif need == "no kernels":
        fused.use_kernels = False
    elif need == "hook":
        layer.register_forward_hook(lambda *_: None)
    else:
        fused = copy.deepcopy(fused)
    assert_near(logits(fused), wanted)
    assert is_packed(fused) == (need in ("hook", "copy"))


def test_a_compiled_model_stays_packed(quantised):
    fused = ours(quantised("w4a16"))
    wanted = logits(fused)
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_near(compiled(TOKENS.to(DEVICE), use_cache=False).logits.cpu(), wanted)
    assert is_packed(fused)


@pytest.mark.parametrize("scheme", MAIN)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_lora_trains_through_the_nodes(quantised, scheme, checkpointing):
    case = quantised(scheme)
    fused, theirs = adapted(
        [ours(case), stock(case) if scheme == "nf4" else dense(case)], lora_dropout=0.2
    )
    # PEFT rounds a new adapter to the dtype of an FP8 weight.
    peft.set_peft_model_state_dict(theirs, peft.get_peft_model_state_dict(fused))
    for model in (fused, theirs)[: 2 * checkpointing]:
        model.gradient_checkpointing_enable()
    found = step(fused)
    for name, wanted in step(theirs).items():
        assert_near(found[name], wanted)
    assert is_fused(fused) and is_packed(fused.get_base_model())
    assert_near(logits(fused, TOKENS[:1, :1]), logits(theirs, TOKENS[:1, :1]))


def test_a_qlora_under_autocast_draws_stocks_dropout(quantised):
    case = quantised("nf4")
    models = [
        peft.prepare_model_for_kbit_training(load(case, HALF), False) for load in (ours, stock)
    ]
    fused, theirs = adapted(models, lora_dropout=0.2)
    found, own = step(fused, autocast=True), step(theirs, autocast=True)
    assert torch.equal(found["next draw"], own["next draw"])
    assert operations(lambda: step(fused, autocast=True))["BranchBackward"] == 6
    for name in own:  # rounding moves a gradient by a few percent, and another mask by half
        assert (found[name] - own[name]).norm() <= 0.2 * own[name].norm()


def test_an_adapter_merges_into_a_model_that_has_run(quantised):
    case = quantised("w4a16")
    (fused,) = adapted([ours(case)])
    wanted = logits(fused)
    merged = fused.merge_and_unload()
    for layer in merged.modules():
        layer.quantization_enabled = False  # or compressed-tensors rounds the sum again
    assert_near(logits(merged), wanted)


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
def test_a_qlora_follows_the_stock_losses_under_trl(quantised, tmp_path):
    import trl
    from datasets import Dataset

    def train(model):
        options = {"logging_steps": 1, "learning_rate": 0.02, "optim": "sgd", "bf16": False}
        options |= {"report_to": [], "save_strategy": "no", "use_cpu": DEVICE == "cpu"}
        texts = [" ".join(f"t{5 + n * k % 300}" for k in range(2 + n % 4)) for n in range(8)]
        torch.manual_seed(0)
        run = trl.SFTTrainer(
            model,
            args=trl.SFTConfig(
                str(tmp_path), max_steps=10, per_device_train_batch_size=2, **options
            ),
            train_dataset=Dataset.from_dict({"text": texts}),
            processing_class=tiny_tokenizer(),
            peft_config=config(task_type="CAUSAL_LM", lora_dropout=0.05),
        )
        for (
            weight
        ) in run.model.parameters():  # TRL makes them bfloat16, which the interpreter lacks
            weight.data = weight.data.float() if weight.requires_grad else weight.data
        run.train()
        history = [[e["loss"], e["grad_norm"]] for e in run.state.log_history if "loss" in e]
        return torch.tensor(history), run.model

    (found, model), (wanted, _) = train(ours(quantised("nf4"))), train(stock(quantised("nf4")))
    assert len(found) == 10 and is_fused(model)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=0)
