"""A dtype or a mode that the stock model takes gives its results, with the kernels."""

import functools
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from accuracy import DEVICE, DTYPES
from stock_cases import RECIPES, assert_as_stock, decoded, launches, load, results, trained
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from training.tiny_models import TOKENS
from transformers import AutoModelForSeq2SeqLM, T5Config

import kernelgen

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Running PyTorch code"),
]
HALF = DTYPES[-1]


def assert_near(ours, theirs, exact):
    """In the stock dtypes, and at most twice as far from float32 as stock, plus two ulps."""
    for found, wanted, truth in zip(ours, theirs, exact, strict=True):
        assert found.dtype == wanted.dtype
        floor = 2 * torch.finfo(HALF).eps * truth.norm()
        assert (found - truth).norm() <= 2 * (wanted - truth).norm() + floor


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_that_is_built_in_float16_keeps_its_kernels(written, recipe):
    (full, stock), halves = load(written(recipe)), load(written(recipe), dtype=torch.float16)
    with launches() as usual:
        results(full)
    with launches() as ran:
        ours = results(halves[0])
    assert set(ran) >= set(usual) and usual
    assert_near(ours[:1], [decoded(halves[1])], [decoded(stock)])


@pytest.mark.parametrize(
    ("dtype", "forward", "backward"),
    [(torch.float32, True, False), (torch.float32, False, True), (HALF, True, True)],
    ids=["forward alone", "backward alone", "both, in 16 bits"],
)
@pytest.mark.parametrize("recipe", RECIPES)
def test_any_autocast_state_in_either_pass(written, recipe, dtype, forward, backward):
    def step(model, forward=forward, backward=backward):
        model.eval().zero_grad()
        model.training = True  # for the fused loss, and no dropout
        with torch.autocast(DEVICE, HALF, enabled=forward):
            output = model(tokens, labels=tokens, output_hidden_states=recipe == "layernorm")
        with torch.autocast(DEVICE, HALF, enabled=backward):
            output.loss.backward()
        gradient = model.get_input_embeddings().weight.grad
        return output.logits, gradient, *(output.hidden_states or ())

    tokens, models = TOKENS.to(DEVICE), load(written(recipe), dtype=dtype)
    exact = step(load(written(recipe))[1], False, False)
    with launches() as ran:
        ours = step(models[0])
    assert_near(ours, step(models[1]), exact)
    # Float32 experts compute in another dtype than their weights have.
    assert ran or (recipe, dtype, forward) == ("moe-experts", torch.float32, True)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = T5Config(**sizes, vocab_size=384, feed_forward_proj="gated-gelu", dropout_rate=0.0)
    config.decoder_start_token_id = 0
    torch.manual_seed(0)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recipe", ["decoder-layer", "rmsnorm", "gated-mlp"])
def test_t5_in_float16_with_its_float32_projection(t5, recipe, tmp_path):
    where = {"model": t5, "out": tmp_path / "project"}
    kernelgen.new(recipe, **where)

    def step(**options):
        model, tokens = kernelgen.from_pretrained(t5, **options).to(DEVICE), TOKENS.to(DEVICE)
        output = model(tokens, labels=tokens)
        output.loss.backward()
        with torch.no_grad():
            one = model(tokens[:1, :1], decoder_input_ids=tokens[:1, :1]).logits
        return output.logits, model.shared.weight.grad, one

    with launches() as ran:
        ours = step(kernel=where["out"], dtype=torch.float16)
    assert ran
    assert_near(ours, step(use_kernels=False, dtype=torch.float16), step(use_kernels=False))


POLICIES = {
    "matmuls": lambda context, op, *args, **kwargs: "mm" in str(op),
    "nothing": lambda context, op, *args, **kwargs: False,
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("recipe", ["decoder-layer", "attention", "norm-mlp", "moe-experts"])
def test_selective_checkpointing(written, recipe, policy):
    models = load(written(recipe))
    contexts = functools.partial(create_selective_checkpoint_contexts, POLICIES[policy])
    for model in models:
        model.train().activation_checkpointing_enable(
            {"use_reentrant": False, "context_fn": contexts}
        )
    with launches() as ran:
        for _ in range(5):  # enough that its steps would be replayed
            assert_as_stock(models, trained)
    assert ran


@pytest.mark.skipif(DEVICE == "cuda", reason="needs Triton's interpreter")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_interpreter_leaves_bfloat16_to_the_reference_with_one_warning(
    written, recipe, autocast
):
    case = written(recipe)
    models = load(case, dtype=torch.float32 if autocast else torch.bfloat16)
    exact = decoded(load(case)[1])
    for name in [name for name in sys.modules if name.endswith("._support.runtime")]:
        sys.modules[name]._warned.clear()
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext(),
    ):
        (ours, our_loss, _), (theirs, their_loss, _) = map(results, models)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert abs(our_loss - their_loss) < 0.05
    said = [w for w in caught if "bfloat16 in Triton's interpreter" in str(w.message)]
    assert len(said) == 1 or (autocast and not said)
