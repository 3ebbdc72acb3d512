"""Decoding in each twin with true sizes, for layers that keep a cache.

Such a layer often has other code for one token, which a call with no cache never reaches. The
stock model fills the cache, so a long one costs the interpreter little. A recurrent state is taken
through several steps, and then compared itself: a fault in it can take long to reach the logits.
"""

import copy
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from ...compare.tensors import Tensors, cast
from ...compare.whole_model import OUTPUT, Precision
from ...model import main_output
from ...model.nested import map_tensors, tensors_in
from ...plan.graphing import contents_of
from .models import Models
from .pairs import Pair
from .subject import Subject
from .verdict import StockFailed, by_stock

SHORT, LONG = 5, 1100  # attention kernels split a long cache among programs
RECURRENT_STEPS = 3
CAPPED_CACHE = 5_000_000  # numbers
_POSITIONS = re.compile(r"(positions|max_position_embeddings|max_seq_len)$")


@dataclass(frozen=True)
class CachedStep:
    label: str
    tokens: int
    models: Models
    inputs: Tensors
    caches: dict[str, Cache]  # by the model's name for the argument
    steps: int = 1  # each with the same token

    @torch.no_grad()
    def run(self, model: Any, inputs: Tensors, precision: Precision) -> Tensors:
        caches = {name: _in_dtype(cache, model.dtype) for name, cache in self.caches.items()}
        with precision:
            outputs = [model(**inputs, **caches, use_cache=True) for _ in range(self.steps)]
        return {OUTPUT: torch.stack([*map(main_output, outputs)])} | _states(caches)


def cached_steps(subject: Subject) -> list[CachedStep]:
    """A twin whose stock model can't take such a step has none."""
    steps = []
    for pair in {p.models: p for p in subject.true_pairs if _takes_cache(p)}.values():
        subject.step(f"Filling a cache for {pair.label}", timed=False)
        with suppress(StockFailed), by_stock():
            steps.append(_after(SHORT, pair))
            if _suits_a_long_cache(pair, steps[-1]):
                steps[-1] = _after(LONG, pair)
    subject.step("")
    return steps


def masked_steps(subject: Subject) -> list[CachedStep]:
    """In the small twin, after as long a cache as it takes, whose first token is padding."""
    for pair in filter(_takes_cache, subject.pairs):
        subject.step(f"Filling a cache for {pair.label}", timed=False)
        with suppress(StockFailed), by_stock():
            return [_after(min(LONG, _longest(pair)), pair, padded=True)]
    return []


def _longest(pair: Pair) -> int:
    """On a GPU, a position past the end of a table is an error that nothing can catch."""
    config = pair.models.stock.config.get_text_config(decoder=True).to_dict()
    limits = [value for key, value in config.items() if _POSITIONS.search(key) and value]
    return int(min(limits, default=2 * LONG) / 1.1)


def _takes_cache(pair: Pair) -> bool:
    names = (name for m in pair.stock.modules() for name in inspect.signature(m.forward).parameters)
    return pair.models.stock.can_generate() and any(re.search("cache|past", n) for n in names)


def _suits_a_long_cache(pair: Pair, short: CachedStep) -> bool:
    layers = [vars(layer) for cache in short.caches.values() for layer in _layers(cache)]
    numbers = sum(tensor.numel() for tensor in tensors_in(layers)) * LONG // SHORT
    return (
        bool(re.search("head|all sizes|^$", pair.note))
        and _longest(pair) >= LONG
        # A recurrent state doesn't grow, and its stock code is slow.
        and not any("state" in name for layer in layers for name in layer)
        and (numbers <= CAPPED_CACHE or not pair.setup.capped)
    )


@torch.no_grad()
def _after(tokens: int, pair: Pair, padded: bool = False) -> CachedStep:
    models = pair.models
    has_encoder = models.stock.config.is_encoder_decoder
    key, rest = ("decoder_input_ids", models.inputs(1, 3)) if has_encoder else ("input_ids", {})
    ids = models.inputs(1, tokens + 1, media=has_encoder)[key]
    caches: dict[str, Cache] = {}
    for chunk in ids[:, :-1].split(256, dim=1):  # which bounds the memory of eager attention
        output = models.stock(**rest | {key: chunk}, **caches, use_cache=True)
        if not (caches := {name: v for name, v in output.items() if isinstance(v, Cache)}):
            raise StockFailed("The stock model returns no cache.")
    steps = RECURRENT_STEPS if _states(caches) and not padded else 1
    taken = f"{steps} steps" if steps > 1 else "one step"
    label = f"{pair.label}, {taken} after {tokens} cached tokens, float32"
    if padded:
        mask = torch.ones_like(ids)
        mask[:, 0] = 0
        rest, label = rest | {key.replace("input_ids", "attention_mask"): mask}, f"{label}, padded"
    return CachedStep(label, tokens, models, rest | {key: ids[:, -1:]}, caches, steps)


def _states(caches: dict[str, Cache]) -> Tensors:
    found = (item for cache in caches.values() for item in contents_of(cache))
    return {f"cache's {name}": tensor for name, tensor in found if "states" in name}


def _layers(cache: Cache) -> list[Any]:
    parts = [part for part in vars(cache).values() if isinstance(part, Cache)] or [cache]
    return [layer for part in parts for layer in getattr(part, "layers", ())]


def _in_dtype(cache: Cache, dtype: torch.dtype) -> Cache:
    cache = copy.deepcopy(cache)
    for layer in _layers(cache):
        vars(layer).update(map_tensors(lambda tensor: cast(tensor, dtype), vars(layer)))
    return cache
