"""Proving that a model's own code decodes rightly in a graph, before a layer gives it one.

Some models count tokens in Python, or from the shape of their cache, and go wrong without a sound.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from ..compat.transformers import use_traceable_experts
from ..core.errors import one_line
from ..model import Twin
from ..model.nested import tensors_in
from ..model.quiet import own_randomness, quietly
from ..model.recorded_graphs import recorded_graphs
from ..templates.package._support.own_code import fingerprints
from ..templates.package._support.written_for import FINGERPRINTS
from .probing import close

Tensors = dict[str, Tensor]

PROMPT, STEPS, WINDOW = 4, 10, 6
_WINDOWS = ("sliding_window", "attention_chunk_size")


def generates(twin: Twin) -> bool:
    return twin.model.can_generate() and any(n.endswith("input_ids") for n in twin.inputs())


def with_short_windows(twin: Twin) -> Twin:
    """So that a few steps go past a sliding window's end."""
    config = copy.deepcopy(twin.config)
    text = config.get_text_config(decoder=True)
    windows = [name for name in _WINDOWS if (vars(text).get(name) or 0) > WINDOW]
    if not windows:
        return twin
    vars(text).update(dict.fromkeys(windows, WINDOW))
    with quietly(), own_randomness(0):
        model = type(twin.model)(config).float().eval()
    own, learnt = model.state_dict(), twin.model.state_dict()
    model.load_state_dict({n: t for n, t in learnt.items() if t.shape == own[n].shape}, False)
    return replace(twin, model=model)


def prompts(twin: Twin) -> list[Tensors]:
    """Two batches, padded differently. The second meets the graphs that the first has left."""
    batches = [twin.inputs(2, PROMPT, seed) for seed in (0, 1)]
    for row, batch in enumerate(batches):
        if "input_ids" in batch and not twin.examples:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            batch["attention_mask"][row, : row + 1] = 0
    return batches


@contextmanager
def in_small_rooms(generation: ModuleType, device: str) -> Iterator[None]:
    """A package's `generation` outgrows its cache within a few steps, and runs on a CPU too."""
    stand_in = recorded_graphs(generation) if device == "cpu" else nullcontext()
    with patch.object(generation.step, "AHEAD", 4), stand_in:
        yield


def generated(model: Any, inputs: Tensors) -> Tensors:
    """Each step's logits, and the cache. Tokens are forced, and the last ends the sequences."""
    ids = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"][0].tolist()
    ordinary = [token for token in ids if ids.count(token) == 1] or ids
    end = next(token for token in range(len(ids) + 1) if token not in ids)
    script = [*(ordinary[step % len(ordinary)] for step in range(STEPS)), end]
    result = GenerationMixin.generate(
        model,
        **inputs,
        logits_processor=[_Forcing(script)],
        max_new_tokens=2 * STEPS,
        eos_token_id=end,
        pad_token_id=end,
        decoder_start_token_id=ordinary[0],
        do_sample=False,
        num_beams=1,
        use_cache=True,
        cache_implementation=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    found = {f"output of step {i + 1}": logits for i, logits in enumerate(result.logits)}
    return found | {f"cache's {name}": tensor for name, tensor in contents_of(result.cache)}


class _Forcing:
    """A logits processor. It fails if it is called after the end."""

    def __init__(self, script: list[int]) -> None:
        self.script = script

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.zeros_like(scores)
        forced[:, self.script.pop(0)] = 1
        return forced


def contents_of(cache: Any) -> Iterator[tuple[str, Tensor]]:
    own = getattr(cache, "self_attention_cache", cache)
    for index, layer in enumerate(own.layers if isinstance(own, Cache) else ()):
        for name in ("keys", "values", "conv_states", "recurrent_states"):
            for part, tensor in enumerate(tensors_in(getattr(layer, name, None))):
                if tensor.numel():
                    yield f"{name} in layer {index}" + f", part {part}" * bool(part), tensor


def why_eager(twin: Twin) -> str | None:
    """None if the twin's stock code decodes through the graph's path as it does without."""
    generation = import_module("..templates.package.generation", __package__)
    try:
        with quietly(), own_randomness(0):
            model = copy.deepcopy(with_short_windows(twin).model)
            use_traceable_experts(model)
            wanted = [generated(model, inputs) for inputs in prompts(twin)]
    except Exception as error:  # a model's code can raise anything
        return f"its stock twin doesn't generate ({one_line(error)})"
    generation.add_decode_graph(model)
    as_packaged = patch.dict(FINGERPRINTS, fingerprints(type(model)))
    with quietly(), own_randomness(0), in_small_rooms(generation, "cpu"), as_packaged:
        for inputs, eager in zip(prompts(twin), wanted, strict=True):
            try:
                found = generated(model, inputs)
            except Exception as error:
                return f"its code fails on a cache of fixed size ({one_line(error)})"
            if reason := not_replayed(model):
                return reason
            if differing := [n for n in eager if not close(found.get(n), eager[n], 1e-4)]:
                return f"a replay changes the {differing[0]}"
    return None


def not_replayed(model: Any) -> str | None:
    """Why the last call of `generated` didn't run through graphs."""
    graph = model.decode_graph
    return graph.reason or (None if graph.replays >= STEPS // 2 else "its steps aren't replayed")
