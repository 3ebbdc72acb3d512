"""Time `generate` on the GPU against the steps that it replays, for configs of the basket.

    python scripts/bench_generate.py [CONFIG...] [--static]

A call is sampled, with its prefill, and is the median of three in wall time. A step is the graph
that such a call replays, halfway through it, in device time. `--static` adds stock's compiled
route.
"""

import argparse
import logging
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bench_basket import BASKET, write_packages

from kernelgen.benchmark.contenders import load_kernel, load_stock, random_weights
from kernelgen.benchmark.gpu import Gpu, Graph, find_gpu
from kernelgen.benchmark.workloads import generate_call

NEW = 256
PROMPTS = {1: 16, 16: 64, 64: 64}  # tokens, by the size of the batch
CACHED = {16: 2048, 64: 512}  # for steps alone
REPLAYS = 8


def call_of(model: Any, batch: int, tokens: int, new: int = NEW, **options: Any) -> Callable:
    """Rows after the first are padded on the left, by up to a quarter."""
    ids = torch.randint(5, 900, (batch, tokens), device=model.device)
    padding = 7 * torch.arange(batch, device=model.device)[:, None] % (tokens // 4)
    mask = (torch.arange(tokens, device=model.device) >= padding).long()
    return partial(generate_call(model, new, **options), input_ids=ids, attention_mask=mask)


def call_ms(gpu: Gpu, call: Callable, repeats: int) -> float:
    call()
    return 1e3 * statistics.median(gpu.wall_time([call]) for _ in range(repeats))


def step_ms(gpu: Gpu, model: Any, batch: int, tokens: int, new: int) -> float:
    """A call of `new` tokens is stopped at its fourth, and its graph is timed as it stands."""
    steps = sys.modules[type(model.decode_graph.shelf).__module__].Step
    finish, times = steps.finish, []

    def time_and_finish(step: Any) -> None:
        def replay_and_rewind() -> None:
            for _ in range(REPLAYS):
                step.replay()
            step.fixed.counts -= REPLAYS

        graph = Graph(replay_and_rewind, [])
        times.extend(gpu.device_time(graph, 1) for _ in range(5))
        finish(step)

    def stop(ids: torch.Tensor, _: Any) -> torch.Tensor:
        return torch.full((batch,), ids.shape[1] >= tokens + 4, device=ids.device)

    with patch.object(steps, "finish", time_and_finish):
        call_of(model, batch, tokens, new)(stopping_criteria=[stop])
    return 1e3 * statistics.median(times) / REPLAYS


def one_read_ms(gpu: Gpu, model: Any, tokens: int) -> float:
    """Of a dense model's weights and a cache of so many tokens, at the speed of a copy."""
    config, embedding = model.config, model.get_input_embeddings().weight
    size = sum(weight.nbytes for weight in model.parameters())
    size -= 0 if config.tie_word_embeddings else embedding.nbytes
    size += 4 * tokens * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device=gpu.device)
    copy = Graph(partial(target.copy_, source), [])
    return 1e3 * min(gpu.device_time(copy, 5) for _ in range(3)) / 5 * size / 2**31


def lines(gpu: Gpu, model: Any, stock: Any, *, static: bool, repeats: int = 3) -> Iterator[str]:
    for batch, tokens in PROMPTS.items():
        call = call_ms(gpu, call_of(model, batch, tokens), repeats)
        prefill = call_ms(gpu, call_of(model, batch, tokens, 1), repeats)
        step = step_ms(gpu, model, batch, tokens + NEW // 2, NEW // 2)
        yield (
            f"batch {batch}: a call takes {call:.0f} ms and a step {step:.3f}. That is "
            f"{call / NEW / step:.2f}x, or {(call - prefill) / (NEW - 1) / step:.2f}x after prefill"
        )
    if model.config.model_type in ("llama", "qwen3"):
        for batch, tokens in CACHED.items():
            step = step_ms(gpu, model, batch, tokens, 4 * REPLAYS)
            share = one_read_ms(gpu, model, batch * tokens) / step
            yield f"{batch}x{tokens} cached: a step takes {step:.2f} ms. One read is {share:.0%}"
    model.decode_graph.enabled = False
    eager = [call_ms(gpu, call_of(m, 1, 16, 16), repeats) / 16 for m in (model, stock)]
    model.decode_graph.enabled = True
    yield "with no graph, a token takes {:.1f} ms, and stock's {:.1f}".format(*eager)
    if static:
        theirs = call_ms(gpu, call_of(stock, 1, 16, cache="static"), repeats)
        ours = call_ms(gpu, call_of(model, 1, 16), repeats)
        yield f"stock's static route takes {theirs:.0f} ms a call, or {theirs / ours:.2f}x ours"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=[n for n in BASKET if "bert" not in n])
    parser.add_argument("--static", action="store_true")
    arguments, gpu = parser.parse_args(), find_gpu()
    logging.getLogger("kernels").setLevel(logging.ERROR)
    for name in arguments.configs:
        with tempfile.TemporaryDirectory() as scratch:
            source, packages = write_packages(BASKET[name], Path(scratch))
            weights = random_weights(source, gpu.device)
            model = load_kernel(source, packages["kernel"], weights, gpu.device)
            stock = load_stock(source, weights, gpu.device)
            for line in lines(gpu, model, stock, static=arguments.static):
                print(f"{name} on an {gpu.name}, {line}.", flush=True)
        del model, stock, weights
        gpu.release()


if __name__ == "__main__":
    main()
