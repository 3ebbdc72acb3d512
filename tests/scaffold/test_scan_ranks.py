import pytest
from transformers import LlamaConfig, MambaConfig, Qwen3MoeConfig

import kernelgen
from kernelgen.model import resolve_model
from kernelgen.model.work import FEW_TOKENS, SDPA, TOKENS, Work, count_work
from kernelgen.plan.facts import Facts
from kernelgen.workflows.ranking import rank

SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}


def source_of(config, folder):
    config.save_pretrained(folder)
    return resolve_model(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    source = source_of(LlamaConfig(**SIZES, intermediate_size=768), tmp_path_factory.mktemp("m"))
    return Facts(source), count_work(source)


def test_the_counts_are_those_of_the_formulas(llama):
    _, work = llama
    moved = 2 * (TOKENS * 256 + 256 * 768 + TOKENS * 768)
    assert work["model.layers.1.mlp.up_proj", None] == Work(moved, 2 * TOKENS * 256 * 768, 1)
    # Two matmuls, of which a causal mask needs half.
    attention = Work(2 * 4 * TOKENS * 256, 2 * TOKENS**2 * 256, 1)
    assert work["model.layers.0.self_attn", SDPA] == attention
    rows_read_and_written, ids = 2 * 2 * TOKENS * 256, 8 * TOKENS
    assert work["model.embed_tokens", None].bytes == rows_read_and_written + ids


def test_only_the_chosen_experts_count(tmp_path):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
    work = count_work(source_of(Qwen3MoeConfig(**SIZES, **experts), tmp_path))
    matmuls = 2 * TOKENS * 2 * 3 * 256 * 512
    assert work["model.layers.0.mlp.experts", None].arithmetic == pytest.approx(matmuls, rel=0.01)


@pytest.mark.thorough
def test_a_loop_over_tokens_is_counted_on_few_of_them(tmp_path):
    work = count_work(source_of(MambaConfig(**SIZES), tmp_path))
    assert work["lm_head", None].arithmetic == 2 * FEW_TOKENS * 256 * 512


def test_the_parts_add_up_and_the_untouched_are_those_with_no_recipe(llama):
    covered = {"model.layers.0.mlp": ["some-recipe"], "rotary_pos_emb": ["another"]}
    parts, untouched = rank(*llama, covered)
    assert [part.work for part in parts] == sorted((part.work for part in parts), reverse=True)
    for share in ("work", "bytes", "arithmetic", "launches"):
        assert sum(getattr(part, share) for part in parts) == pytest.approx(1)
        bare = sum(getattr(part, share) for part in parts if not part.recipes)
        assert getattr(untouched, share) == pytest.approx(bare)
    rows = {(part.name, part.count, part.recipes) for part in parts}
    assert rows >= {
        ("LlamaMLP", 1, ("some-recipe",)),
        ("LlamaMLP", 1, ()),
        ("rotary_pos_emb", 2, ("another",)),
        ("LlamaRMSNorm", 5, ()),
    }


@pytest.mark.thorough
def test_a_hybrid_model_shows_whose_kernel_does_most_of_its_work():
    found = kernelgen.scan("qwen3_5_text")
    assert found.parts[0].name == "chunk_gated_delta_rule" and not found.parts[0].recipes
    assert found.parts[0].other_kernel == "kernels-community/fla"
    parts = {part.name: part for part in found.parts}
    assert "fused-loss" in parts["lm_head"].recipes
    assert "gated-mlp" in parts["Qwen3_5MLP"].recipes
    assert "derived" in parts["Qwen3_5RMSNormGated"].recipes
    mixer = next(f for f in found.findings if f.target == "Qwen3_5GatedDeltaNet")
    assert "turns those kernels off" in mixer.reason and not mixer.command


@pytest.mark.thorough
def test_the_screen_leaves_out_what_nobody_would_try(cli):
    printed = cli("scan", "t5").stdout
    assert printed.index("T5Attention") < printed.index("T5LayerNorm") < printed.index("untouched")
    assert "dropout" not in printed and "T5Stack" not in printed
    assert "kernelgen optimize t5" in printed
