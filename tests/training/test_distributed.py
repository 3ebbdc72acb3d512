import pickle

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import TOKENS, assert_close
from two_ranks import run_on_two_ranks

RUNS = [
    *[("fused", engine) for engine in ("ddp", "fsdp", "tp")],
    *[(name, engine) for name in ("layer", "replaced", "biased") for engine in ("fsdp", "tp")],
    *[(name, "tp") for name in ("kept", "chain")],
]
each_run = pytest.mark.parametrize(("name", "engine"), RUNS)

# One worker, so that the ranks run once.
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def results(cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    (root / "runs.pickle").write_bytes(pickle.dumps({run: cases(run[0]) for run in RUNS}))
    run_on_two_ranks("every_engine.py", root)
    return root


def ranks(results, name, engine):
    return [torch.load(results / name / engine / f"rank{rank}.pt") for rank in range(2)]


@each_run
def test_each_rank_has_the_stock_logits_and_gradients(cases, results, name, engine):
    stock = cases(name).stock()
    stock(TOKENS, labels=TOKENS).loss.backward()
    for found in ranks(results, name, engine):
        assert_close(found["logits"], stock(found["tokens"]).logits)
        assert_close(found["gradients"], {n: p.grad for n, p in stock.named_parameters()})


@each_run
def test_the_ranks_save_the_stock_checkpoint(cases, results, name, engine):
    saved, original = (
        load_file(folder / "model.safetensors")
        for folder in (results / name / engine, cases(name).checkpoint)
    )
    torch.testing.assert_close(saved, original, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "engine"), [run for run in RUNS if run[1] != "ddp"])
def test_a_rank_holds_half_of_every_projection(results, name, engine):
    for found in ranks(results, name, engine):
        shares = [share for key, share in found["held"].items() if key.endswith("proj.weight")]
        assert len(shares) >= 8
        assert shares == pytest.approx([0.5] * len(shares), abs=0.02)


@pytest.mark.parametrize("name", [name for name, engine in RUNS if engine == "tp"])
def test_tensor_parallel_ranks_generate_the_stock_tokens(cases, results, name):
    expected = cases(name).stock().generate(TOKENS[:1], max_new_tokens=2, do_sample=False)
    for found in ranks(results, name, "tp"):
        assert torch.equal(found["generated"], expected)


def test_a_whole_layer_is_sharded_by_the_stock_plan(cases, results):
    assert ranks(results, "layer", "tp")[0]["plan"] == cases("layer").stock().tp_plan


def test_gate_and_up_stay_paired_so_nothing_is_gathered_between_the_projections(results):
    plan = ranks(results, "fused", "tp")[0]["plan"]
    assert plan["model.layers.*.post_attention_layernorm.gate_up_proj"] == "packed_colwise"
    assert plan["model.layers.*.post_attention_layernorm.down_proj"] == "rowwise"


def test_an_adapter_under_tensor_parallelism_needs_kept_projections(results):
    found = torch.load(results / "lora0.pt")
    assert_close([found["kept"], found["layer"]], [found["expected"]] * 2)
    assert "--keep-projections" in found["fused"]


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_lora_trains_in_the_layers_kernels_on_each_rank(cases, results, engine):
    stock = cases("layer").stock()
    stock.load_adapter(results / "adapter0", is_trainable=True)
    stock(TOKENS, labels=TOKENS).loss.backward()
    expected = {name: p.grad for name, p in stock.named_parameters() if "lora_" in name}
    for rank in range(2):
        gradients, launched = torch.load(results / f"lora-{engine}{rank}.pt")
        assert_close(gradients, expected)
        assert "correlate_columns" in launched


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "tp"])
def test_the_example_takes_one_adam_step_from_the_checkpoint(cases, results, engine):
    before = cases("fused").stock().state_dict()
    after = load_file(results / "example" / engine / "model.safetensors")
    steps = {key: (after[key] - before[key]).abs().max().item() for key in before}
    assert steps == pytest.approx(dict.fromkeys(before, 2e-5), rel=0.05)
