"""Time the hybrids of the basket against stock on the GPU, in device time.

    python scripts/bench_mixers.py [CONFIG...]

A decode step is a CUDA graph, after 128 tokens. For prefill and training, the durations of the
kernels are added up, with wall time in brackets. Both models use the scans that are installed.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench_basket import BASKET, TRAIN, write_packages
from bench_generate import REPLAYS, call_ms, step_ms
from transformers import StaticCache

from kernelgen.benchmark.contenders import load_kernel, load_stock, random_weights
from kernelgen.benchmark.gpu import Call, Gpu, find_gpu
from kernelgen.benchmark.workloads import prefill_call, training_step

BATCHES, CACHED = (1, 8, 32, 128), 128


@torch.no_grad()
def stock_step_ms(gpu: Gpu, model: Any, batch: int) -> float:
    cache = StaticCache(config=model.config, max_cache_len=2 * CACHED)
    ids = torch.randint(5, 900, (batch, CACHED), device=model.device)
    step = partial(model, input_ids=ids[:, :1].clone(), cache=cache, use_cache=True)
    with gpu.timing():
        model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        step()
        graph = gpu.capture([step], 1)
        return 1e3 * statistics.median(gpu.device_time(graph, REPLAYS) for _ in range(5)) / REPLAYS


def kernels_of(call: Call) -> list[Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return list(profile.key_averages())


def batch_ms(gpu: Gpu, call: Call) -> str:
    wall = call_ms(gpu, call, 5)
    return f"{sum(k.self_device_time_total for k in kernels_of(call)) / 1e3:.1f} ({wall:.1f})"


def lines(gpu: Gpu, model: Any, stock: Any, with_loss: Any) -> Iterator[str]:
    for batch in BATCHES:
        theirs, ours = stock_step_ms(gpu, stock, batch), step_ms(gpu, model, batch, CACHED, CACHED)
        yield f"decode step at batch {batch}: stock {theirs:.2f} ms, ours {ours:.2f}"
        gpu.release()
    with torch.no_grad():
        theirs, ours = (batch_ms(gpu, prefill_call(m, 4, 2048)) for m in (stock, model))
    yield f"prefill of 4x2048: stock {theirs} ms, ours {ours}"
    theirs, ours = (batch_ms(gpu, training_step(m, 2, 2048)) for m in (stock, model))
    fused = batch_ms(gpu, training_step(with_loss, 2, 2048))
    yield f"training step of 2x2048: stock {theirs} ms, ours {ours}, with {TRAIN} {fused}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["qwen3.5-0.8b", "granite-4.0-h-1b"])
    logging.getLogger("kernels").setLevel(logging.ERROR)
    arguments, gpu = parser.parse_args(), find_gpu()
    for name in arguments.configs:
        with tempfile.TemporaryDirectory() as scratch:
            source, packages = write_packages(BASKET[name], Path(scratch))
            weights = random_weights(source, gpu.device)
            model, with_loss = (
                load_kernel(source, p, weights, gpu.device) for p in packages.values()
            )
            for line in lines(gpu, model, load_stock(source, weights, gpu.device), with_loss):
                print(f"{name} on an {gpu.name}, {line}.", flush=True)
        del model, with_loss, weights
        gpu.release()


if __name__ == "__main__":
    main()
