"""The whole model: generating, prefill, a decode step in a CUDA graph, and a training step."""

import inspect
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticCache

from ..model import main_output
from .gpu import Call, Gpu
from .models import Models, longest_sequence, model_inputs
from .race import OUT_OF_MEMORY, Entrant, Rules, race, tensors_in
from .results import Case, Figure

log = logging.getLogger(__name__)

# Against stock in bfloat16, which is itself a percent or two from float32 after 32 layers.
TOLERANCE = 0.1
SHORTEST_BATCH = 256


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for the batch."""

    batch: int = 4
    sequence: int = 2048
    prompt: int = 16
    generated: int = 16
    cached: int = 128  # in a static cache with room for twice as many


SIZES = Sizes()


def applies(workload: str, model: PreTrainedModel) -> bool:
    """Any model has a forward pass. The other workloads are those of a decoder."""
    return workload == "prefill" or (model.can_generate() and not model.config.is_encoder_decoder)


def time_workload(workload: str, gpu: Gpu, models: Models, peers: Collection[str]) -> Case:
    if workload == "generate":
        return _time_generate(gpu, models)
    if workload == "decode":
        return _time_decode(gpu, models, compiled="compile-model" in peers)
    return _time_batch(workload, gpu, models)


def prefill_call(model: PreTrainedModel, batch: int, tokens: int) -> Call:
    """As `generate` begins: it fills a cache, and keeps the last position's logits."""
    inputs = model_inputs(model, batch, tokens) | _accepted(model, use_cache=True, logits_to_keep=1)
    return lambda: main_output(model(**inputs))


def next_token_call(model: PreTrainedModel, cache: Any, cached: int) -> Call:
    """Fill `cache` with so many tokens. Each call then decodes one more."""
    ids = model_inputs(model, 1, cached + 1)["input_ids"]
    _logits(model, ids[:, :-1], cache)
    return partial(_logits, model, ids[:, -1:].clone(), cache)


def _logits(model: PreTrainedModel, ids: Tensor, cache: Any) -> Tensor:
    return model(input_ids=ids, cache=cache, use_cache=True).logits


def _time_generate(gpu: Gpu, models: Models) -> Case:
    # The end token is in no vocabulary, so that every model makes as many.
    config = GenerationConfig(
        max_new_tokens=SIZES.generated,
        do_sample=False,
        use_cache=True,
        cache_implementation="dynamic",
        eos_token_id=[2**31 - 1],
        pad_token_id=0,
    )

    def call(model: PreTrainedModel) -> Call:
        ids = model_inputs(model, 1, SIZES.prompt)["input_ids"]
        mask = torch.ones_like(ids)
        return partial(model.generate, input_ids=ids, attention_mask=mask, generation_config=config)

    def probe(model: PreTrainedModel) -> Tensor:
        # Random weights leave near ties, so right models may still choose different tokens.
        return next_token_call(model, DynamicCache(config=model.config), SIZES.prompt)()

    figures = _race(gpu, _entrants(models, call, probe), graphs=False)
    shape = f"{SIZES.generated} tokens"
    return Case("generate", shape, True, "wall", SIZES.generated, "tokens/s", figures)


def _time_decode(gpu: Gpu, models: Models, *, compiled: bool) -> Case:
    entrants = _entrants(models, decode_step)
    if compiled:
        log.info("Compiling the model twice, which takes a minute or more each time")
        torch.compiler.reset()
        stock, kernel, *_ = _entrants(models, partial(decode_step, compiled=True))
        entrants.append(replace(stock, name="torch.compile", role="peer"))
        entrants.append(replace(kernel, name="kernel, compiled"))
    figures = _race(gpu, entrants, graphs=True)
    return Case("decode", f"token {SIZES.cached + 1}", True, "device", 1, "tokens/s", figures)


def decode_step(model: PreTrainedModel, *, compiled: bool = False) -> Call:
    """The same token at the same position each time, however often a graph of it is replayed."""
    cache = StaticCache(config=model.config, max_cache_len=2 * SIZES.cached)
    step: Any = next_token_call(model, cache, SIZES.cached)
    if compiled:
        step = partial(torch.compile(step.func, dynamic=False), *step.args)
    positions = [layer.cumulative_length for layer in cache.layers]
    windows = [layer for layer in cache.layers if layer.is_sliding]

    def step_and_rewind() -> Tensor:
        logits = step()
        torch._foreach_sub_(positions, 1)  # `cache.crop` would add a launch for each layer
        for layer in windows:
            layer.cumulative_length_int -= 1
        return logits

    return step_and_rewind


def _time_batch(workload: str, gpu: Gpu, models: Models) -> Case:
    """Prefill or training, on half as many tokens for as long as some entrant lacks memory."""
    batch, tokens = SIZES.batch, longest_sequence(models.stock, SIZES.sequence)
    training = workload == "train"
    while True:
        call = partial(_training_step if training else prefill_call, batch=batch, tokens=tokens)
        entrants = _entrants(models, call, partial(_seeded, call) if training else None)
        figures = _race(gpu, entrants, graphs=False, grad=training)
        fits = all(figure.failure != OUT_OF_MEMORY for figure in figures)
        if fits or batch * tokens <= SHORTEST_BATCH:
            shape = f"{batch}x{tokens}"
            return Case(workload, shape, True, "wall", batch * tokens, "tokens/s", figures)
        log.info("%s at %dx%d doesn't fit in memory; halving it", workload, batch, tokens)
        batch, tokens = (batch // 2, tokens) if batch > 1 else (1, tokens // 2)
        gpu.release()


def _training_step(model: PreTrainedModel, batch: int, tokens: int) -> Call:
    """Returns the loss, and gradients of embeddings, which have been through every layer."""
    ids = model_inputs(model.train(), batch, tokens)["input_ids"]
    embedding = model.get_input_embeddings().weight

    def step() -> tuple[Tensor, Tensor]:
        try:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            return loss.detach(), embedding.grad[ids[0]]
        finally:
            model.zero_grad()

    return step


def _seeded(call: Callable[[PreTrainedModel], Call], model: PreTrainedModel) -> Any:
    """The call's result, with the same dropout for every entrant."""
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        return call(model)()


def _entrants(
    models: Models,
    call: Callable[[PreTrainedModel], Call],
    probe: Callable[[PreTrainedModel], Any] | None = None,
) -> list[Entrant]:
    def entrant(model: PreTrainedModel) -> Entrant:
        return Entrant(
            "stock",
            "stock",
            lambda: [call(model.eval())],
            probe=partial(probe, model) if probe else None,
            held_bytes=sum(weight.nbytes for weight in model.parameters()),
        )

    entrants = [
        entrant(models.stock),
        replace(entrant(models.kernel), name="kernel", role="kernel"),
    ]
    if liger := models.liger:
        peer = replace(entrant(liger.model), name="Liger", role="peer", context=liger.active)
        entrants.append(peer)
    return entrants


def _race(
    gpu: Gpu, entrants: list[Entrant], *, graphs: bool, grad: bool = False
) -> tuple[Figure, ...]:
    return race(gpu, entrants, Rules(tensors_in, lambda _: TOLERANCE, graphs=graphs, grad=grad))


def _accepted(model: PreTrainedModel, **options: Any) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in accepted}
