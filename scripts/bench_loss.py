"""Time the head and the loss, forward and backward, as docs/loss.md reports them.

    python scripts/bench_loss.py [TOKENSxHIDDENxVOCABULARY...]

It needs a GPU and Liger. Everything is in bfloat16, with random values.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from kernelgen.templates.package.loss import linear_cross_entropy

SHAPES = ["8192x1024x151936", "8192x4096x128256"]
DEVICE, DTYPE = "cuda", torch.bfloat16
Calls = dict[str, Callable[[], Tensor | None]]


def race(calls: Calls, rounds: int = 7) -> None:
    """Print each call's time and peak memory. They take turns, so that all meet the same clocks."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    peaks, losses = {}, {}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            start.record()
            losses[name] = call()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end))
            peaks[name] = torch.cuda.max_memory_allocated() - before
    for name, loss in losses.items():
        warm = times[name][1:]
        time = f"{statistics.median(warm):8.2f} ms ({min(warm):.2f} to {max(warm):.2f})"
        result = "" if loss is None else f", loss {loss.item():.4f}"
        print(f"  {name:<20}{time}, {peaks[name] / 2**30:.2f} GiB{result}", flush=True)


def profile(name: str, call: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    kernels = sorted((e.self_device_time_total / 1e3, e.key) for e in profiler.key_averages())
    print(f"  The {name} loss's kernels take {sum(time for time, _ in kernels):.2f} ms:")
    for time, kernel in reversed(kernels[-6:]):
        print(f"  {time:8.2f} ms {kernel[:70]}")


def op_calls(tokens: int, width: int, vocabulary: int) -> Calls:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    hidden = torch.randn(tokens, width, device=DEVICE).to(DTYPE).requires_grad_()
    weight = (torch.randn(vocabulary, width, device=DEVICE) / width**0.5).to(DTYPE)
    weight.requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    few = targets.where(torch.arange(tokens, device=DEVICE) % 4 == 0, -100)
    liger = LigerFusedLinearCrossEntropyLoss()

    @torch.no_grad()
    def matmuls() -> None:
        logits = hidden @ weight.T
        torch.mm(logits, weight)
        torch.mm(logits.T, hidden)

    def both_ways(loss: Tensor) -> Tensor:
        loss.backward()
        hidden.grad = weight.grad = None
        return loss.detach()

    def fused(head: Tensor, labels: Tensor) -> Tensor:
        return both_ways(linear_cross_entropy(hidden, head, None, labels) / (labels >= 0).sum())

    return {
        "bare matmuls": matmuls,
        "stock": lambda: both_ways(F.cross_entropy(F.linear(hidden, weight).float(), targets)),
        "Liger": lambda: both_ways(liger(weight, hidden, targets)),
        "fused": lambda: fused(weight, targets),
        "fused, frozen head": lambda: fused(weight.detach(), targets),
        "fused, 1/4 labels": lambda: fused(weight, few),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    shapes = parser.parse_args().shapes
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    for shape in shapes:
        print(shape)
        calls = op_calls(*map(int, shape.split("x")))
        race(calls)
        for name in ("stock", "fused"):
            profile(name, calls[name])


if __name__ == "__main__":
    main()
