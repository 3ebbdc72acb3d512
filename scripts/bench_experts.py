"""Time the experts of `moe-experts` on a GPU, without their router: the figures in docs/experts.md.

    python scripts/bench_experts.py [MODEL...] [--liger]

Each case is verified against the stock module in float32, and then timed in a CUDA graph.
"""

import argparse
import copy
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from kernels import get_local_kernel
from torch import Tensor
from transformers import AutoConfig

import kernelgen
from kernelgen.benchmark.gpu import Call, Gpu, find_gpu
from kernelgen.compare.tolerance import rms_bound, rms_error

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "mixtral-8x7b": {"model_type": "mixtral"},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_local_experts": 32},
}
CASES = [(1, False), (16, False), (256, False), (8192, False), (8192, True)]
ROUNDS = 7
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def load_experts(values: dict[str, Any], folder: Path) -> Any:
    """One layer's experts, from a package that is generated for the model."""
    (folder / "config.json").write_text(json.dumps(values))
    project = kernelgen.new("moe-experts", model=folder / "config.json", out=folder / "kernel").root
    kernelgen.build(project)
    config = AutoConfig.for_model(**values, experts_implementation="auto")
    with torch.device("cuda"):
        experts = get_local_kernel(project).layers.MoeExpertsLayout(config).experts.bfloat16()
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=config.hidden_size**-0.5)
    return experts


def as_stock(experts: Any) -> Experts:
    return partial(type(experts).__bases__[0].forward, experts)


def as_liger(experts: Any) -> Experts:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    weights = experts.gate_up_proj, experts.down_proj
    return lambda x, index, shares: LigerFusedMoEFunction.apply(x, *weights, index.int(), shares)


def problem(config: Any, count: int, tokens: int) -> tuple[Tensor, ...]:
    """Tokens, a uniform choice of experts, its weights, and an incoming gradient."""
    x, dy = torch.randn(2, tokens, config.hidden_size, device="cuda", dtype=torch.bfloat16)
    logits, index = torch.randn(tokens, count, device="cuda").topk(config.num_experts_per_tok)
    return x, index, logits.softmax(-1).bfloat16(), dy


def run(call: Experts, module: Any, tensors: tuple[Tensor, ...], backward: bool) -> list[Tensor]:
    x, index, shares, dy = tensors
    if not backward:
        with torch.no_grad():
            return [call(x, index, shares)]
    x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
    y = call(x, index, shares)
    return [y.detach(), *torch.autograd.grad(y, [x, shares, *module.parameters()], dy)]


def verify(
    experts: Any, calls: dict[str, Experts], tensors: tuple[Tensor, ...], back: bool
) -> None:
    precise = copy.deepcopy(experts).float()
    precise.config._experts_implementation = "eager"
    wide = tuple(t.float() if t.is_floating_point() else t for t in tensors)
    exact = run(as_stock(precise), precise, wide, back)
    stock, ours = (run(calls[name], experts, tensors, back) for name in ("stock", "kernel"))
    # In parts, since Mixtral's gradients would take many GB as float32 copies.
    parts = ([part for whole in one for part in whole.chunk(8)] for one in (ours, stock, exact))
    for found, plain, truth in zip(*parts, strict=True):
        if not rms_error(found, truth) <= rms_bound(plain, truth, torch.bfloat16):
            raise SystemExit(f"The kernel is wrong at {len(tensors[0])} tokens.")


def device_times(gpu: Gpu, entrants: dict[str, list[Call]]) -> dict[str, float]:
    """Median microseconds a call. The entrants take turns, so that they share the card's heat."""
    with gpu.timing():
        for calls in entrants.values():
            calls[0]()
        graphs = {name: gpu.capture(calls, len(calls)) for name, calls in entrants.items()}
        rounds = [{n: gpu.device_time(g, 3) for n, g in graphs.items()} for _ in range(ROUNDS)]
    return {
        name: statistics.median(times[name] for times in rounds) * 1e6 / (3 * len(calls))
        for name, calls in entrants.items()
    }


def time_case(gpu: Gpu, experts: Any, tokens: int, backward: bool, liger: bool) -> str:
    count = len(experts.down_proj)
    # With few tokens each call chooses other experts, or their weights would be found in L2.
    problems = [problem(experts.config, count, tokens) for _ in range(16 if tokens <= 16 else 1)]
    calls = {"stock": as_stock(experts), "kernel": experts}
    verify(experts, calls, problems[0], backward)
    entrants: dict[str, list[Call]] = {
        name: [partial(run, call, experts, tensors, backward) for tensors in problems]
        for name, call in calls.items()
    }
    gpu.release()  # or garbage that is freed during a call would hide part of its peak
    peaks = {name: gpu.peak_bytes(runs[0]) for name, runs in entrants.items()}
    times = device_times(gpu, entrants | _limit(experts, problems))
    if liger and tokens > 256:
        rival = partial(run, as_liger(experts), experts, problems[0], backward)
        times["Liger"], peaks["Liger"] = _kernel_time(rival), gpu.peak_bytes(rival)
    words = [f"{name} {time:,.1f} us" for name, time in times.items()]
    words += [
        f"{name} peaks at {peak / 2**20:,.0f} MiB" for name, peak in peaks.items() if backward
    ]
    gpu.release()
    return f"{times['stock'] / times['kernel']:.2f}x: {', '.join(words)}"


def _limit(experts: Any, problems: list[tuple[Tensor, ...]]) -> dict[str, list[Call]]:
    """A sum that reads as many bytes as the chosen experts hold."""
    if len(problems[0][0]) > 256:
        return {}
    each = sum(weight[0].nbytes for weight in experts.parameters())
    chosen = statistics.mean(len(index.unique()) for _, index, *_ in problems)
    size = int(each * chosen) // 1024 * 1024
    buffers = torch.randn(1 + 2**28 // size, size // 4, device="cuda")  # more than L2 holds
    return {"reading the chosen weights": [buffer.sum for buffer in buffers]}


def _kernel_time(call: Call) -> float:
    """Liger waits for the host, so it can't be captured. This sums its kernels, without gaps."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(ROUNDS):
            call()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / ROUNDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--liger", action="store_true", help="for Qwen3. It autotunes for minutes")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"choose from {', '.join(MODELS)}, not {', '.join(unknown)}")
    gpu = find_gpu()
    print(gpu.name, f"torch {torch.__version__}")
    torch.manual_seed(0)
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            experts = load_experts(MODELS[name], Path(scratch))
            for tokens, backward in CASES:
                liger = options.liger and name.startswith("qwen3")
                line = time_case(gpu, experts, tokens, backward, liger)
                print(f"{name}, {tokens} tokens{' with backward' * backward}: {line}", flush=True)


if __name__ == "__main__":
    main()
