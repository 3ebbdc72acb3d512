"""Time quantised models on the GPU against bfloat16 and against stock, for configs of the basket.

    python scripts/bench_quantized.py [CONFIG...]

A decode step is the graph that `generate` replays after 128 tokens, in device time. The rest is
wall time. `generate` samples 256 tokens at batch 1, prefill is 4x2048, and a LoRA's step 2x2048.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bench_basket import BASKET, TRAIN, write_packages
from bench_finetuning import steps_of
from bench_generate import call_ms, call_of, step_ms
from transformers import BitsAndBytesConfig, CompressedTensorsConfig, FineGrainedFP8Config

from kernelgen.benchmark.contenders import random_weights
from kernelgen.benchmark.finetuning import with_lora
from kernelgen.benchmark.gpu import Gpu, find_gpu
from kernelgen.benchmark.liger import apply_liger
from kernelgen.benchmark.workloads import prefill_call
from kernelgen.compare.quantised import with_compressed_tensors
from kernelgen.loading.package import Package
from kernelgen.loading.patching import load_with_kernels, load_without_kernels
from kernelgen.model import ModelSource
from kernelgen.plan.formats import FORMATS

BATCHES = (1, 4, 16, 64)
NF4 = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": torch.bfloat16}
AS_IT_LOADS = {
    "bfloat16": lambda: None,
    "FP8": FineGrainedFP8Config,
    "NF4": lambda: BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in NF4.items()}
    ),
}
STORED = {
    "W4A16": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
    "FP8 by channel": {"type": "float", "num_bits": 8, "strategy": "channel"},
}
Load = Callable[[Package | None], Any]  # None for the stock model


def loader(source: ModelSource, gpu: Gpu, name: str, folder: Path) -> Load:
    def load(package: Package | None, checkpoint: Path | None = None, **options: Any) -> Any:
        gpu.release()
        options |= {"dtype": torch.bfloat16, "device_map": {"": gpu.device}}
        if checkpoint is None:
            options["config"] = type(source.config).from_dict(source.config.to_dict())
            options["state_dict"] = random_weights(source, gpu.device)
            options["quantization_config"] = AS_IT_LOADS.get(name, lambda: None)()
        if package is None:
            return load_without_kernels(source.model_class, checkpoint, **options)
        return load_with_kernels(source.model_class, checkpoint, package, **options)

    if name not in STORED:
        return load
    with_compressed_tensors(partial(load, None), folder / name, **STORED[name])
    return partial(load, checkpoint=folder / name)


def held(gpu: Gpu, model: Any) -> str:
    if hasattr(model, "decode_graph"):
        model.decode_graph.enabled = False  # which frees its cache
    gpu.release()
    return f"{torch.cuda.memory_allocated() / 2**30:.2f} GiB held"


@torch.no_grad()
def inference(gpu: Gpu, model: Any) -> Iterator[str]:
    if hasattr(model, "decode_graph"):
        steps = (f"{step_ms(gpu, model, batch, 128, 128):.2f}" for batch in BATCHES)
        yield f"steps at batch {BATCHES} {', '.join(steps)} ms"
    repeats = 3 if hasattr(model, "decode_graph") else 1
    call_of(model, 1, 16, 4)()
    yield f"generate {call_ms(gpu, call_of(model, 1, 16), repeats):.0f} ms"
    yield f"prefill {call_ms(gpu, prefill_call(model, 4, 2048), 3):.1f} ms"
    for tokens in (64, 512):
        yield f"1x{tokens} {call_ms(gpu, prefill_call(model, 1, tokens), 5):.1f} ms"
    yield held(gpu, model)


def training(gpu: Gpu, model: Any, liger: bool = False) -> str:
    with with_lora(model), apply_liger(model).active() if liger else nullcontext():
        (step,) = steps_of(model, [2048])
        gpu.release()
        torch.cuda.reset_peak_memory_stats()
        time = call_ms(gpu, step, 5)
    return f"LoRA's step {time:.0f} ms in {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def lines(gpu: Gpu, name: str, load: Load, package: Package) -> Iterator[str]:
    yield f"ours: {', '.join(inference(gpu, load(package)))}"
    if name not in ("bfloat16", "FP8"):  # stock's block FP8 takes a kernel from the Hub
        optimized = {"quantization_config": CompressedTensorsConfig(use_optimized_inference=True)}
        options = optimized if name == "FP8 by channel" else {}
        yield f"stock: {', '.join(inference(gpu, load(None, **options)))}"
    if name in ("bfloat16", "NF4"):
        yield f"ours: {training(gpu, load(package))}"
    if name == "NF4":
        yield f"stock: {training(gpu, load(None))}"
        yield f"Liger: {training(gpu, load(None), liger=True)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["llama-3-8b"])
    parser.add_argument("--only", nargs="+", default=[*AS_IT_LOADS, *STORED], metavar="FORMAT")
    logging.getLogger("kernels").setLevel(logging.ERROR)
    arguments, gpu = parser.parse_args(), find_gpu()
    for config in arguments.configs:
        with tempfile.TemporaryDirectory() as scratch:
            source, packages = write_packages(BASKET[config], Path(scratch), tuple(FORMATS))
            for name in arguments.only:
                load = loader(source, gpu, name, Path(scratch))
                for line in lines(gpu, name, load, packages[TRAIN]):
                    print(f"{config} in {name} on an {gpu.name}, {line}.", flush=True)


if __name__ == "__main__":
    main()
