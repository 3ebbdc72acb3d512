"""The calls that `tune` speeds up, most wanted first: decoding, then prefill and training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import util
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ..benchmark.contenders import has_examples, longest_sequence, model_inputs
from ..benchmark.finetuning import with_lora
from ..benchmark.gpu import Call
from ..compare.tensors import normal
from ..loading.package import Package
from ..model import main_output, project_model
from .job import Job, Workload
from .models import Pair, formats_of, load_pair
from .stopwatch import Stopwatch


class Shape(NamedTuple):
    kind: str  # decode, prefill, padded or train
    batch: int
    tokens: int


# An entry serves down to half of its size, so these leave no gap in the number of rows.
SHAPES = (
    *(Shape("decode", batch, 192) for batch in (1, 8, 16, 64, 32, 4, 2, 128)),
    Shape("decode", 8, 2048),
    Shape("decode", 1, 2048),
    *(Shape("prefill", 1, tokens) for tokens in (512, 2048, 256, 1024)),
    Shape("train", 2, 2048),
    Shape("prefill", 4, 2048),
    Shape("train", 4, 512),
    Shape("padded", 4, 512),
)
LORA_SHAPES = (Shape("decode", 1, 192), Shape("decode", 8, 192), Shape("train", 2, 2048))


def model_workloads(
    job: Job,
    package: Package,
    stopwatch: Stopwatch,
    shapes: Sequence[Shape] = SHAPES,
    lora_shapes: Sequence[Shape] = LORA_SHAPES,
) -> Iterator[Workload]:
    """Each is valid until the next is asked for."""
    source = project_model(job.project, job.model, trust_remote_code=job.trust_remote_code)
    takes_lora = any(package.root.glob("build/*/decoder/lora_kernel.py")) and util.find_spec("peft")
    for format in formats_of(source, package):
        pair = load_pair(source, package, stopwatch, format)
        label = f" in {format}" if format else ""
        yield from _at(pair, [s for s in shapes if not format or s.kind != "train"], label)
        if takes_lora and lora_shapes and not format:
            with ExitStack() as adapted:
                for model in pair[:2]:
                    adapted.enter_context(with_lora(model))
                yield from _at(pair, lora_shapes, " with a LoRA")
        del pair


def _at(pair: Pair, shapes: Sequence[Shape], label: str) -> Iterator[Workload]:
    model, found = pair.kernel, {}
    decodes = model.can_generate() and not model.config.is_encoder_decoder
    for kind, batch, tokens in shapes:
        is_step = kind == "decode" and hasattr(model, "decode_graph")
        is_text = model.main_input_name == "input_ids" and not has_examples(model)
        if (kind == "decode" and not decodes) or (kind in ("decode", "padded") and not is_text):
            continue
        # With no graph of the package's own, one token with no cache has the same rows.
        tokens = longest_sequence(model, tokens + is_step) - is_step
        tokens = 1 if kind == "decode" and not is_step else tokens
        name = f"{kind} {'examples' if has_examples(model) else f'{batch}x{tokens}'}{label}"
        if is_step:
            start, exact = (partial(_decode, m, batch, tokens) for m in pair[:2])
        else:
            start, exact = (partial(_pass, m, pair, kind, batch, tokens) for m in pair[:2])
        found[name] = Workload(name, start, partial(_once, exact), is_step, pair.first)
    yield from found.values()


def _once(start: Callable[[], Call]) -> Any:
    return start()()


@torch.no_grad()
def _decode(model: Any, batch: int, cached: int) -> Call:
    """The step that `generate` replays. Each call puts its token in the same place."""
    ids = model_inputs(model, batch, cached + 1)["input_ids"]
    cache = DynamicCache(config=model.config)
    model(input_ids=ids[:, :-1], cache=cache, use_cache=True)
    inputs = {"input_ids": ids[:, -1:].clone(), "cache": cache, "use_cache": True}
    step = None
    if hasattr(model, "decode_graph") and model.device.type == "cuda":
        step = type(model.decode_graph.shelf)().take(model, None, inputs, 64)

    @torch.no_grad()
    def call() -> list[Tensor]:
        # A fault in one column shows more in the hidden states than in the logits.
        hidden: list[Tensor] = []
        with model.base_model.register_forward_hook(lambda *io: hidden.append(main_output(io[2]))):
            if step is None:
                return [model(**inputs).logits, *hidden]
            step.run(model)
        step.fixed.counts -= 1
        return [step.logits, *hidden]

    return call


def _pass(model: Any, pair: Pair, kind: str, batch: int, tokens: int) -> Call:
    """Forward, and to train backward too. It stays in `eval`, so that no dropout differs."""
    inputs = model_inputs(model, batch, tokens)
    if kind == "padded":
        lengths = torch.linspace(tokens, tokens * 0.75, batch, device=model.device)
        inputs["attention_mask"] = torch.arange(tokens, device=model.device) < lengths[:, None]
    body = model.base_model if inputs.keys() <= {"input_ids", "attention_mask"} else model
    if kind != "train":
        return torch.no_grad()(lambda: main_output(body(**inputs)))
    if model.can_generate():
        inputs["use_cache"] = False
    ours, theirs = (
        {(n, w.shape) for n, w in m.named_parameters() if w.requires_grad} for m in pair[:2]
    )
    shared = [model.get_parameter(name) for name, _ in sorted(ours & theirs)]

    def call() -> list[Tensor]:
        try:
            y = main_output(body(**inputs))
            y.backward(normal(y.shape, 0, y.device).bfloat16().to(y.dtype))
            return [y.detach(), *(weight.grad for weight in shared if weight.grad is not None)]
        finally:
            model.zero_grad()

    return call
