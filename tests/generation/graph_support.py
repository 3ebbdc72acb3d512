"""Small stock models with a decode graph: a real one on a GPU, and a recording on a CPU."""

from contextlib import contextmanager

import torch
from accuracy import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM

from kernelgen.model.nested import tensors_in
from kernelgen.templates.package import generation

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.9}
WHOLE = {"return_dict_in_generate": True, "output_logits": True}
_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_WIDTHS = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "qwen3": {},
    "gemma3_text": {"sliding_window": 7, **_MIXED},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **_HEADS, **_WIDTHS},
}


def tiny(kind="qwen3", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}) | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    generation.add_decode_graph(model)
    return model.to(DEVICE).eval()


def prompt(batch=2, tokens=5, seed=0):
    """The first row of a batch is padded on the left."""
    ids = torch.randint(
        3, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(seed)
    )
    mask = torch.ones_like(ids)
    mask[: batch > 1, :2] = 0
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def generate(model, **options):
    torch.manual_seed(0)
    return model.generate(**prompt() | {"max_new_tokens": 10, "do_sample": False} | options)


@contextmanager
def eagerly(model):
    """Unlike `enabled`, this leaves the model's graphs for a later call to misuse."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    seam = {name: vars(base).pop(name) for name in generation._SEAM}
    try:
        yield
    finally:
        vars(base).update(seam)


def contents(cache):
    """Every attribute of each layer."""
    layers = [(type(layer), vars(layer)) for layer in cache.layers]
    shapes = [{k: v for k, v in state.items() if not tensors_in(v)} for _, state in layers]
    return type(cache), [kind for kind, _ in layers], shapes, tensors_in([s for _, s in layers])


def assert_same_cache(found, wanted):
    (*outline, tensors), (*wanted_outline, wanted_tensors) = contents(found), contents(wanted)
    assert outline == wanted_outline and vars(found).keys() == vars(wanted).keys()
    torch.testing.assert_close(tensors, wanted_tensors, rtol=1e-4, atol=1e-4)


def assert_as_eager(model, *, replayed=True, **options):
    """Tokens, logits, the cache and the random stream. Returns what `generate` did."""
    with eagerly(model):
        wanted = generate(model, **WHOLE | options)
        wanted_next = torch.rand(4, device=DEVICE)
    found = generate(model, **WHOLE | options)
    assert torch.rand(4, device=DEVICE).equal(wanted_next)
    assert found.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=1e-4)
    assert_same_cache(found.cache, wanted.cache)
    graph = model.decode_graph
    if replayed is not None:
        assert (graph.replays > 0, graph.reason is None) == (replayed, replayed), graph.reason
    return found
