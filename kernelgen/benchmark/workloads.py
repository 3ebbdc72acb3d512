"""The whole model: generating, prefill, a decode step in a CUDA graph, and a training step."""

import inspect
import logging
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StaticCache

from ..compat.torch import copy_all, decrement_all
from ..model import main_output
from ..model.nested import tensors_in
from .agenda import Workload
from .contenders import DTYPE, Contenders, has_examples, longest_sequence, model_inputs
from .finetuning import in_float32, with_lora
from .gpu import Call, Gpu
from .race import OUT_OF_MEMORY, Entrant, Rules, race
from .referee import floats_in
from .results import Case, Figure

log = logging.getLogger(__name__)

SHORTEST_BATCH = 256
TRAINING = ("train", "lora", "autocast")
_CHANGES: dict[str, Any] = {"lora": with_lora, "lora-decode": with_lora, "autocast": in_float32}
_Step = tuple[Any, Call, list[Tensor]]  # a cache, a call that adds to it, and its counters


@dataclass(frozen=True)
class Sizes:
    """The sizes of the workloads. All but `batch` count tokens."""

    batch: int = 4
    sequence: int = 2048
    prompt: int = 16
    generated: int = 32
    cached: int = 128  # a fixed cache has room for so many more, whatever it holds
    generated_static: int = 256  # enough that the prompt, which isn't compiled, counts for little


SIZES = Sizes()


def obstacle(workload: str, model: PreTrainedModel) -> str | None:
    """Every model runs prefill, and a masked LM trains too. The rest need a decoder-only model."""
    if workload in ("train", "autocast") and getattr(model, "is_quantized", False):
        return "quantised weights can't be trained, so try --only lora"
    trains = workload in TRAINING and type(model).__name__.endswith("ForMaskedLM")
    decodes = model.can_generate() and not model.config.is_encoder_decoder
    return None if workload == "prefill" or trains or decodes else "it isn't a decoder alone"


def time_workload(workload: Workload, gpu: Gpu, models: Contenders, peers: Collection[str]) -> Case:
    if workload.name in ("generate", "static"):
        return _time_generate(workload, gpu, models)
    with ExitStack() as changes:
        if workload.name in _CHANGES:
            peer = [models.liger.model] if models.liger else []
            for model in (models.stock, models.kernel, *peer):
                changes.enter_context(_CHANGES[workload.name](model))
        if compiled := "compile-model" in peers:
            log.info("Compiling the model, which takes a minute or more")
            torch.compiler.reset()
        time = _time_decode if workload.name.endswith("decode") else _time_batch
        return time(workload, gpu, models, compiled=compiled)


def prefill_call(model: PreTrainedModel, batch: int, tokens: int, compiled: bool = False) -> Call:
    """The first step of `generate`: it fills a cache, and keeps the last position's logits."""
    inputs = model_inputs(model, batch, tokens) | _accepted(model, use_cache=True, logits_to_keep=1)
    run = torch.compile(model) if compiled else model
    return lambda: main_output(run(**inputs))


def generate_call(
    model: PreTrainedModel, batch: int, prompt: int, tokens: int, cache: str, **options: Any
) -> Callable[..., Any]:
    """Rows after the first are padded on the left, by up to a quarter."""
    # This end token is in no vocabulary, so every model generates the same number of tokens.
    config = GenerationConfig(
        max_new_tokens=tokens,
        do_sample=True,
        temperature=0.7,
        top_k=50,
        top_p=0.9,
        use_cache=True,
        cache_implementation=cache,
        eos_token_id=[2**31 - 1],
        pad_token_id=0,
        **options,
    )
    ids = model_inputs(model, batch, prompt)["input_ids"]
    rows, length = (torch.arange(size, device=ids.device) for size in ids.shape)
    mask = (length >= 7 * rows[:, None] % (ids.shape[1] // 4 + 1)).long()
    return partial(model.generate, input_ids=ids, attention_mask=mask, generation_config=config)


def next_token_call(model: PreTrainedModel, cache: Any, cached: int, batch: int = 1) -> Call:
    """Fill `cache` with so many tokens. Each call then decodes one more."""
    return partial(_logits, model, _fill(model, cache, batch, cached), cache)


def _fill(model: PreTrainedModel, cache: Any, batch: int, cached: int) -> Tensor:
    """Returns the next token of each row."""
    ids = model_inputs(model, batch, cached + 1)["input_ids"]
    model(input_ids=ids[:, :-1], cache=cache, use_cache=True, **_accepted(model, logits_to_keep=1))
    return ids[:, -1:].clone()


def _logits(model: PreTrainedModel, ids: Tensor, cache: Any) -> Tensor:
    return model(input_ids=ids, cache=cache, use_cache=True).logits


def _time_generate(workload: Workload, gpu: Gpu, models: Contenders) -> Case:
    batch, prompt, tokens = workload.batch or 1, workload.tokens or SIZES.prompt, SIZES.generated
    if workload.name == "static":
        log.info("With a static cache, generate compiles the model, in a minute or more")
        torch.compiler.reset()
        tokens = SIZES.generated_static

    def call(model: PreTrainedModel, **options: Any) -> Callable[..., Any]:
        is_static = workload.name == "static" and not hasattr(model, "decode_graph")
        cache = "static" if is_static else "dynamic"
        return generate_call(model, batch, prompt, tokens, cache, **options)

    def probe(model: PreTrainedModel) -> Tensor:
        # Force the tokens: random weights give near ties, which correct models break differently.
        generate = call(model, output_logits=True, return_dict_in_generate=True)
        return generate(prefix_allowed_tokens_fn=lambda _, ids: [len(ids) % 7]).logits[-1]

    figures = _race(gpu, _entrants(models, call, probe), graphs=False)
    shape = f"{tokens} tokens" + f" after {batch}x{prompt}" * bool(workload.batch)
    return Case(workload.name, shape, True, "wall", batch * tokens, "tokens/s", figures)


def _time_decode(workload: Workload, gpu: Gpu, models: Contenders, *, compiled: bool) -> Case:
    batch, cached = workload.batch or 1, workload.tokens or SIZES.cached
    step = partial(decode_step, batch=batch, cached=cached)
    entrants = _entrants(models, step)
    if compiled:
        stock, kernel, *_ = _entrants(models, partial(step, compiled=True))
        entrants.append(replace(stock, name="torch.compile", role="peer"))
        entrants.append(replace(kernel, name="kernel, compiled"))
    figures = _race(gpu, entrants, graphs=True)
    shape = f"token {cached + 1}" + f" of {batch} rows" * (batch > 1)
    return Case(workload.name, shape, True, "device", batch, "tokens/s", figures)


def decode_step(model: PreTrainedModel, batch: int, cached: int, *, compiled: bool = False) -> Call:
    """The same token at the same position each time, however often a graph of it is replayed."""
    own = None if compiled else _step_of_generate(model, batch, cached)
    cache, step, cache_counts = own or _static_step(model, batch, cached, compiled=compiled)
    positions = _held(cache, "cumulative_length", "cumulative_length_linear") + cache_counts
    windows = [layer for layer in cache.layers if hasattr(layer, "cumulative_length_int")]
    kinds = filter(None, (_held(cache, name) for name in ("conv_states", "recurrent_states")))
    states = [(held, [state.clone() for state in held]) for held in kinds]

    def step_and_rewind() -> Tensor:
        logits = step()
        decrement_all(positions)  # `cache.crop` would add a launch for each layer
        for layer in windows:
            layer.cumulative_length_int -= 1
        for held, before in states:
            copy_all(held, before)
        return logits

    return step_and_rewind


def _static_step(model: PreTrainedModel, batch: int, cached: int, *, compiled: bool) -> _Step:
    cache = StaticCache(config=model.config, max_cache_len=cached + SIZES.cached)
    step: Any = next_token_call(model, cache, cached, batch)
    if compiled:
        step = partial(torch.compile(step.func, dynamic=False), *step.args)
    return cache, step, []


def _step_of_generate(model: Any, batch: int, cached: int) -> _Step | None:
    """That of a package's own graph, if this device has graphs."""
    if not hasattr(model, "decode_graph") or model.device.type != "cuda":
        return None
    cache = DynamicCache(config=model.config)
    inputs = {"input_ids": _fill(model, cache, batch, cached), "cache": cache, "use_cache": True}
    step = type(model.decode_graph.shelf)().take(model, None, inputs, SIZES.cached)
    return step.fixed.cache, lambda: step.run(model) or step.logits, [step.fixed.counts]


def _held(cache: Any, *names: str) -> list[Tensor]:
    """The tensors of these names. A hybrid model's layers each have only some."""
    return tensors_in([getattr(layer, name, None) for layer in cache.layers for name in names])


def _time_batch(workload: Workload, gpu: Gpu, models: Contenders, *, compiled: bool) -> Case:
    """Time prefill or training. The number of tokens is halved until every entrant fits."""
    name, batch = workload.name, workload.batch or SIZES.batch
    tokens = longest_sequence(models.stock, workload.tokens or SIZES.sequence)
    training = name in TRAINING
    step: Any = partial(training_step, autocast=name != "train") if training else prefill_call

    def entrants(**options: bool) -> list[Entrant]:
        call = partial(step, batch=batch, tokens=tokens, **options)
        return _entrants(models, call, partial(_seeded, call) if training else None)

    while True:
        peers = [replace(entrants(compiled=True)[0], name="torch.compile", role="peer")] * compiled
        figures = _race(gpu, entrants() + peers, graphs=False, grad=training)
        if has_examples(models.stock):
            return Case(name, "example inputs", True, "wall", 1, "calls/s", figures)
        fits = all(figure.failure != OUT_OF_MEMORY for figure in figures)
        if fits or batch * tokens <= SHORTEST_BATCH:
            shape = f"{batch}x{tokens}"
            return Case(name, shape, True, "wall", batch * tokens, "tokens/s", figures)
        log.info("%s at %dx%d doesn't fit in memory; halving it", name, batch, tokens)
        batch, tokens = (batch // 2, tokens) if batch > 1 else (1, tokens // 2)
        gpu.release()


def training_step(
    model: PreTrainedModel, batch: int, tokens: int, autocast: bool = False, compiled: bool = False
) -> Call:
    """Returns the loss, and any gradients of embeddings, which have been through every layer."""
    ids = model_inputs(model.train(), batch, tokens)["input_ids"]
    embedding = model.get_input_embeddings().weight
    options = {"use_cache": False} if model.can_generate() else {}
    run = torch.compile(model) if compiled else model

    def step() -> tuple[Tensor, ...]:
        try:
            with torch.autocast(ids.device.type, DTYPE, enabled=autocast):
                loss = run(input_ids=ids, labels=ids, **options).loss
            loss.backward()
            return loss.detach(), *([] if embedding.grad is None else [embedding.grad[ids[0]]])
        finally:
            model.zero_grad()

    return step


def _seeded(call: Callable[[PreTrainedModel], Call], model: PreTrainedModel) -> Any:
    """The call's result, with the same dropout for every entrant."""
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        return call(model)()


def _entrants(
    models: Contenders,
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
    return race(gpu, entrants, Rules(floats_in, graphs=graphs, grad=grad))


def _accepted(model: PreTrainedModel, **options: Any) -> dict[str, Any]:
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in options.items() if name in accepted}
