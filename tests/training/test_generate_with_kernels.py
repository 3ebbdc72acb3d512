"""A written package decodes in a graph by default, through each interface that people call."""

import copy
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from threading import Thread

import pytest
import torch
from accuracy import DEVICE
from tiny_models import TOKENS, assert_close, tiny_tokenizer
from transformers import TextIteratorStreamer, pipeline

from kernelgen.model.recorded_graphs import recorded_graphs

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("drop-in")]

OPTIONS = {"max_new_tokens": 6, "do_sample": True, "top_k": 20, "top_p": 0.9}


@pytest.fixture
def both(cases):
    model = cases("layer").with_kernels().to(DEVICE)
    generation = sys.modules[type(model.decode_graph).__module__]
    with recorded_graphs(generation) if DEVICE == "cpu" else nullcontext():
        yield model, cases("layer").stock().to(DEVICE)
    assert model.decode_graph.replays and model.decode_graph.reason is None


def test_a_pipeline_with_a_padded_batch(both):
    def texts(model):
        torch.manual_seed(0)
        run = pipeline("text-generation", model, tokenizer=tiny_tokenizer(), device=DEVICE)
        return run(["t5 t6 t7", "t8"], batch_size=2, **OPTIONS)

    assert texts(both[0]) == texts(both[1])


def test_a_streamer_in_a_thread(both):
    def pieces(model):
        torch.manual_seed(0)
        streamer = TextIteratorStreamer(tiny_tokenizer(), timeout=120)
        arguments = {"input_ids": TOKENS[:1].to(DEVICE), "streamer": streamer, **OPTIONS}
        thread = Thread(target=model.generate, kwargs=arguments)
        thread.start()
        text = [*streamer]
        thread.join()
        return text

    assert pieces(both[0]) == pieces(both[1])


def test_an_edit_that_reads_a_global_is_not_frozen(both, monkeypatch):
    model = both[0]
    layers = sys.modules[type(model.model.layers[0]).__module__]
    run = eval("lambda *a, **k: stock_run(*a, **k) if GAIN == 1 else halved(*a, **k)", vars(layers))

    def halved(child, around, /, *args, **kwargs):
        return layers.stock_run(child, around._replace(gain=layers.GAIN), *args, **kwargs)

    for name, value in {"stock_run": layers.run, "halved": halved, "run": run, "GAIN": 1}.items():
        monkeypatch.setattr(layers, name, value, raising=False)

    def last_logits(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 6}
        return model.generate(TOKENS[:1].to(DEVICE), **options).logits[-1]

    before, eager = last_logits(model), copy.deepcopy(model)
    layers.GAIN, eager.decode_graph.enabled = 0.5, False
    assert_close(after := last_logits(model), last_logits(eager))
    assert not after.allclose(before)


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
@pytest.mark.parametrize("lora", [False, True])
def test_grpos_rollouts(both, lora, tmp_path):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    def rollouts(model):
        seen = []

        def reward(completions, **_):
            seen.append(completions)
            return [float(len(text)) for text in completions]

        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 6}
        quiet = {"report_to": [], "save_strategy": "no", "use_cpu": DEVICE == "cpu", "bf16": False}
        torch.manual_seed(0)
        trl.GRPOTrainer(
            model,
            reward,
            trl.GRPOConfig(str(tmp_path), max_steps=2, **sizes, **quiet),
            Dataset.from_dict({"prompt": ["t5 t6 t7", "t8 t9"]}),
            processing_class=tiny_tokenizer(),
            peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1) if lora else None,
        ).train()
        return seen

    assert rollouts(both[0]) == rollouts(both[1])
