"""Through a graph, `generate` returns what it does eagerly, and leaves the same behind."""

import copy

import pytest
import torch
from accuracy import DEVICE
from graph_support import (
    KINDS,
    SAMPLED,
    WHOLE,
    assert_as_eager,
    assert_same_cache,
    eagerly,
    generate,
    prompt,
    tiny,
)
from transformers import DynamicCache, MaxTimeCriteria

from kernelgen.model import build_twin
from kernelgen.model.source import from_type
from kernelgen.plan import graphing
from kernelgen.templates.package import generation


@pytest.mark.usefixtures("_either_size", "small_rooms")
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_outgrows_its_room_and_a_second_call(kind):
    model = tiny(kind)
    assert_as_eager(model, max_new_tokens=16)
    assert_as_eager(model, **prompt(tokens=6, seed=1))


@pytest.mark.usefixtures("small_rooms")
@pytest.mark.parametrize(("window", "tokens"), [(2, 3), (7, 3), (7, 6), (7, 7), (7, 19), (64, 3)])
def test_a_sliding_window_below_and_above_the_length(window, tokens):
    assert_as_eager(tiny("gemma3_text", sliding_window=window), **prompt(tokens=tokens))


def test_a_second_call_replays_every_step():
    model = tiny()
    generate(model)
    assert model.decode_graph.replays == 8
    assert_as_eager(model, **prompt(tokens=9, seed=1))
    assert model.decode_graph.replays == 9


@pytest.mark.parametrize("options", [{}, {"attention_mask": None}, {"num_return_sequences": 2}])
def test_a_seed_gives_the_same_sample(options):
    assert_as_eager(tiny(), **SAMPLED, **options)


class Counting:
    """A processor, a criterion and a streamer."""

    def __init__(self):
        self.lengths, self.streamed = [], []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        return scores if torch.is_tensor(scores) else input_ids[:, -1] < 0

    def put(self, tokens):
        self.streamed.append(tokens.flatten().tolist())

    def end(self):
        self.streamed.append(None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("last", [0, 1, 2, 6, 8, 9])
def test_an_end_token_leaves_no_trace_of_a_further_step(kind, last):
    model, options = tiny(kind), SAMPLED | prompt(1)
    options["eos_token_id"] = generate(model, **options)[0, 5 + last].item()
    assert len(assert_as_eager(model, **options, replayed=None).logits) <= last + 1

    def seen():
        spies = [Counting() for _ in range(3)]
        hooks = {"logits_processor": spies[:1], "stopping_criteria": spies[1:2]}
        tokens = generate(model, **options, **hooks, streamer=spies[2])
        return tokens.tolist(), [*map(vars, spies)], torch.rand(2, device=DEVICE).tolist()

    with eagerly(model):
        wanted = seen()
    assert seen() == wanted


@pytest.mark.usefixtures("_either_size")
@pytest.mark.parametrize("kind", KINDS)
def test_a_users_cache_carries_a_conversation_and_shares_no_memory_with_a_later_call(kind):
    def converse(model):
        cache = DynamicCache(config=model.config)
        ids = generate(model, **prompt(1), cache=cache)
        generate(model, **prompt(1, seed=1))
        ids = torch.cat([ids, prompt(1, 3)["input_ids"]], 1)
        return generate(
            model, input_ids=ids, attention_mask=torch.ones_like(ids), cache=cache
        ), cache

    model = tiny(kind)
    with eagerly(model):
        wanted, wanted_cache = converse(model)
    found, cache = converse(model)
    assert model.decode_graph.replays and found.equal(wanted)
    assert_same_cache(cache, wanted_cache)


@pytest.mark.usefixtures("_either_size")
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_cache_is_whole_when_a_callback_reads_it_or_raises(kind):
    def interrupted(model):
        cache, copies = DynamicCache(config=model.config), []

        def criterion(input_ids, scores):
            if input_ids.shape[1] == 9:
                copies.append(copy.deepcopy(cache))
            if input_ids.shape[1] == 13:
                raise KeyboardInterrupt
            return input_ids[:, -1] < 0

        with pytest.raises(KeyboardInterrupt) as raised:
            generate(model, cache=cache, stopping_criteria=[criterion])
        assert raised.traceback and cache.get_seq_length() == 12  # the loop's frame is still alive
        return *copies, copy.deepcopy(cache)

    model = tiny(kind)
    with eagerly(model):
        wanted = interrupted(model)
    for pair in zip(interrupted(model), wanted, strict=True):
        assert_same_cache(*pair)
    assert model.decode_graph.replays


def test_chunks_of_a_prefill_are_not_taken_for_steps():
    assert_as_eager(tiny(), prefill_chunk_size=2, replayed=None)


@pytest.mark.parametrize(
    "options",
    [
        {"prompt_lookup_num_tokens": 2},
        {"num_beams": 2},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"max_new_tokens": 3},
    ],
)
def test_another_way_of_decoding_runs_as_it_did(options):
    model = tiny()
    with eagerly(model):
        wanted = generate(model, **prompt(1), **options)
    assert generate(model, **prompt(1), **options).equal(wanted)
    assert not model.decode_graph.replays


def test_embeddings_in_place_of_a_prompt_and_stocks_other_processors():
    model = tiny()
    embeds = model.model.embed_tokens(prompt()["input_ids"]).detach()
    assert_as_eager(model, input_ids=None, inputs_embeds=embeds)
    stock = {"repetition_penalty": 1.3, "min_new_tokens": 4, "min_p": 0.1, "eos_token_id": 7}
    assert_as_eager(model, **SAMPLED, **stock, stopping_criteria=[MaxTimeCriteria(600)])
    assert_as_eager(model, **prompt(1), guidance_scale=2.0)


def test_a_model_that_drops_its_cache_midway():
    """Phi-3 reads the cache's length, and starts again where its rotary embedding changes."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    limits = {"original_max_position_embeddings": 10, "max_position_embeddings": 40}
    model = tiny("phi3", rope_parameters=rope, **limits)
    ids = assert_as_eager(model, **prompt(1), max_new_tokens=16).sequences
    for last in ids[0, 9:14].tolist():
        assert_as_eager(model, **prompt(1), max_new_tokens=16, eos_token_id=last, replayed=None)


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
@pytest.mark.parametrize("trains", [False, True])
def test_a_step_that_waits_for_the_device_runs_eagerly_and_harms_no_later_graph(trains):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny("llama", rope_parameters=rope, attention_dropout=0.1).train(trains)
    for _ in range(3):
        if trains:
            generate(model, **SAMPLED)
        else:
            assert_as_eager(model, **SAMPLED, replayed=False)
        assert "can't be captured" in model.decode_graph.reason
    assert_as_eager(tiny(), **SAMPLED)


@pytest.mark.parametrize("wanted", ["output_hidden_states", "output_attentions"])
def test_hidden_states_and_attentions_are_each_steps_own(wanted):
    model = tiny()
    model.set_attn_implementation("eager")
    found = assert_as_eager(model, **{wanted: True}, replayed=False)
    assert len({step[-1].data_ptr() for step in found[wanted.removeprefix("output_")]}) == 10
    assert_as_eager(model)  # the hooks that Transformers has left are idle


def test_a_nan_of_an_earlier_call_is_gone():
    model = tiny()
    model.model.embed_tokens.weight.data[2] = torch.nan
    poisoned = prompt(tokens=30)
    poisoned["input_ids"][:, 3] = 2
    assert generate(model, **poisoned, **WHOLE).logits[-1].isnan().all()
    assert_as_eager(model)
    assert model.decode_graph.replays == 9


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_from_inference_mode_serves_outside_it(kind):
    model = tiny(kind)
    with torch.inference_mode():
        assert_as_eager(model, **SAMPLED)
    assert_as_eager(model, **SAMPLED)
    assert model.decode_graph.replays == 9


FAMILIES = ["gpt_oss", "qwen3_moe", "deepseek_v3", "falcon_h1", "mamba2", "gpt2", "bloom"]
FAMILIES += ["whisper:WhisperForConditionalGeneration", "t5:T5ForConditionalGeneration"]
FAMILIES += ["qwen2_5_vl:Qwen2_5_VLForConditionalGeneration"]


@pytest.mark.thorough
@pytest.mark.usefixtures("small_rooms")
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_of_models(kind):
    twin = graphing.with_short_windows(build_twin(from_type(*kind.split(":"))))
    model = twin.model.to(DEVICE)
    graphing.use_traceable_experts(model)
    prompts = [{name: t.to(DEVICE) for name, t in p.items()} for p in graphing.prompts(twin)]
    wanted = [graphing.generated(model, inputs) for inputs in prompts]
    generation.add_decode_graph(model)
    for inputs, eager in zip(prompts, wanted, strict=True):
        torch.testing.assert_close(graphing.generated(model, inputs), eager, rtol=1e-4, atol=1e-4)
        assert graphing.not_replayed(model) is None


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("moshi", "a replay changes"), ("xglm", "reads a tensor"), ("deepseek_v32", "Compressed")],
)
def test_a_model_that_fails_on_its_twin_is_found_out(kind, reason):
    assert reason in graphing.why_eager(build_twin(from_type(kind)))
