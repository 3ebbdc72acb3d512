"""Time fine-tuning on the GPU against its floors, for configs of the basket.

    python scripts/bench_finetuning.py [CONFIG...]

A step is 2x2048 tokens under bfloat16 autocast, in wall time, with the package of `optimize
--train`. A LoRA's floor is the same model with every weight frozen, which finds only its input's
gradient. A decode step is the graph that `generate` replays, in device time.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from bench_basket import BASKET, TRAIN, write_packages
from bench_generate import step_ms

from kernelgen.benchmark.contenders import load_kernel, random_weights
from kernelgen.benchmark.finetuning import frozen, in_float32, with_lora
from kernelgen.benchmark.gpu import Gpu, find_gpu

LENGTHS = {"fixed": [2048] * 4, "padded": [2048, 1203, 1790, 677]}
BATCHES = (1, 16, 64)
LARGEST_IN_FLOAT32 = 2**31  # parameters


def steps_of(model: Any, lengths: list[int]) -> list[Callable[[], None]]:
    """If the lengths vary, the second row ends in a quarter of padding."""

    def step_of(length: int) -> Callable[[], None]:
        ids = torch.randint(5, 900, (2, length), device=model.device)
        mask = torch.ones_like(ids)
        mask[1, length * 3 // 4 :] = len(set(lengths)) == 1
        labels = ids.masked_fill(mask == 0, -100)

        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(ids, attention_mask=mask, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.zero_grad()

        return step

    optimizer = torch.optim.SGD(model.train().parameters())  # it takes no step
    return [*map(step_of, lengths)]


def measure(gpu: Gpu, model: Any) -> dict[str, float]:
    """The ms of a step for each kind of length, and the peak in GiB."""
    found = {}
    torch.cuda.reset_peak_memory_stats()
    for kind, lengths in LENGTHS.items():
        steps = steps_of(model, lengths)
        times = [gpu.wall_time(steps) for _ in range(3 if gpu.wall_time(steps[:2]) > 0.4 else 6)]
        found[kind] = 1e3 * statistics.median(times[1:]) / len(steps)
    return found | {"GiB": torch.cuda.max_memory_allocated() / 2**30}


@contextmanager
def floor_of(model: Any) -> Iterator[None]:
    with frozen(model):
        model.enable_input_require_grads()
        yield
        model.disable_input_require_grads()


def compared(title: str, found: dict[str, float], floor: dict[str, float]) -> str:
    cells = (f"{k} {found[k]:.3g} / {floor[k]:.3g} = {found[k] / floor[k]:.2f}x" for k in found)
    return f"{title}: {', '.join(cells)}"


def training_lines(gpu: Gpu, model: Any) -> Iterator[str]:
    with floor_of(model):
        floor = measure(gpu, model)
    for title, rate in (("LoRA", 0.0), ("LoRA with dropout", 0.05)):
        with with_lora(model, lora_dropout=rate):
            yield compared(title, measure(gpu, model), floor)
    if model.num_parameters() < LARGEST_IN_FLOAT32:
        floor = measure(gpu, model)
        with in_float32(model):
            yield compared("float32 weights", measure(gpu, model), floor)
    model.activation_checkpointing_enable()
    with frozen(model):
        floor = measure(gpu, model)
    with with_lora(model):
        yield compared("LoRA, checkpointed", measure(gpu, model), floor)
    model.activation_checkpointing_disable()


def decoding_line(gpu: Gpu, model: Any) -> str:
    def steps() -> dict[str, float]:
        return {f"batch {n}": step_ms(gpu, model.eval(), n, 144, 128) for n in BATCHES}

    floor = steps()
    with with_lora(model):
        return compared("LoRA's decode step", steps(), floor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["qwen3-0.6b", "llama-3-8b"])
    logging.getLogger("kernels").setLevel(logging.ERROR)
    gpu = find_gpu()
    for name in parser.parse_args().configs:
        with tempfile.TemporaryDirectory() as scratch:
            source, packages = write_packages(BASKET[name], Path(scratch))
            model = load_kernel(
                source, packages[TRAIN], random_weights(source, gpu.device), gpu.device
            )
            for line in (*training_lines(gpu, model), decoding_line(gpu, model)):
                print(f"{name} on an {gpu.name}, {line}", flush=True)
        del model
        gpu.release()


if __name__ == "__main__":
    main()
