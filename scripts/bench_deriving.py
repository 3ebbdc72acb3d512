"""Times derived kernels against eager PyTorch and `torch.compile`, for docs/deriving.md.

    python scripts/bench_deriving.py [CASE...]

It needs a GPU. Each result is verified in bfloat16 before it is timed.
"""

import copy
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernelgen.benchmark.gpu import Call, find_gpu
from kernelgen.benchmark.race import Entrant, Rules, race
from kernelgen.benchmark.referee import floats_in
from kernelgen.benchmark.results import Figure
from kernelgen.core.paths import PROJECT_TEMPLATE
from kernelgen.templates.package.rms_norm import rms_norm

sys.path += [str(Path(__file__).parents[1] / "tests/deriving")]
sys.path += [str(PROJECT_TEMPLATE / "{{cookiecutter.name}}/tests")]
from derived_code import Layer
from ten_modules import make

# A class, the width that it is built with, and the shapes of its inputs: many rows, and one.
CASES = {
    "gated-128": ("Qwen3NextRMSNormGated", 128, (131072, 128), (1, 128)),
    "gated-4096": ("Qwen3NextRMSNormGated", 4096, (16384, 4096), (1, 4096)),
    "xielu": ("XIELUActivation", 21504, (1, 4096, 21504), (1, 1, 21504)),
    "snake": ("Snake1d", 96, (8, 96, 44032), (1, 96, 512)),
    "rmsnorm-128": ("LlamaRMSNorm", 128, (131072, 128), None),
    "rmsnorm-1024": ("LlamaRMSNorm", 1024, (16384, 1024), None),
    "rmsnorm-4096": ("LlamaRMSNorm", 4096, (16384, 4096), None),
    "snake-odd": ("Snake1d", 96, (8, 96, 44101), None),
}
ROLES = {"eager": "stock", "derived": "kernel"}
BUFFERS = 3  # sets of inputs, taken in turn so that none is still in the cache


class TunedRMSNorm(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight, self.eps = stock.weight, stock.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight, self.eps, cast_first=True)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


class NoKernel(nn.Module):
    """Only allocates its results, so its wall time is what autograd costs any op in Python."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def forward(self, *inputs: torch.Tensor) -> Any:
        return _Nothing.apply(*inputs, *self.stock.parameters())


def call_of(module: nn.Module, inputs: list[torch.Tensor], gradient: torch.Tensor | None) -> Call:
    if gradient is None:
        return lambda: module(*inputs)
    leaves = [*(x.requires_grad_() for x in inputs), *module.parameters()]

    def forward_and_backward() -> Any:
        output = module(*inputs)
        return output.detach(), torch.autograd.grad(output, leaves, gradient)

    return forward_and_backward


def races(case: str, device: str = "cuda") -> Iterator[tuple[str, list[Entrant], Rules]]:
    name, width, *shapes = CASES[case]
    stock, example = make(name, width)
    derived = Layer(stock, *example).on(stock)
    for shape in filter(None, shapes):
        for backward in (False, True):
            torch.compiler.reset()
            modules = {"eager": stock, "derived": derived}
            if name == "LlamaRMSNorm":
                modules["tuned"] = TunedRMSNorm(stock)
            elif shape == shapes[0]:
                modules["torch.compile"] = torch.compile(stock)
            elif backward:
                modules["no kernel"] = NoKernel(stock)
            modules = {k: module.to(device, torch.bfloat16) for k, module in modules.items()}
            label = f"{case} {'x'.join(map(str, shape))} {'backward' if backward else 'forward'}"
            entrants, rules = _race_of(modules, len(example), shape, backward, device)
            yield label, entrants, rules
            if "no kernel" in modules:  # without the hand-over to autograd's thread for the GPU
                here = partial(torch.autograd.set_multithreading_enabled, False)
                yield f"{label}, one thread", [replace(e, context=here) for e in entrants], rules


def _race_of(
    modules: dict[str, Any], inputs: int, shape: tuple[int, ...], backward: bool, device: str
) -> tuple[list[Entrant], Rules]:
    torch.manual_seed(0)
    random = torch.randn(BUFFERS, inputs + 1, *shape, device=device, dtype=torch.bfloat16)

    def calls(module: nn.Module, buffers: torch.Tensor = random) -> list[Call]:
        return [
            call_of(module, [x.detach() for x in tensors], gradient if backward else None)
            for gradient, *tensors in buffers
        ]

    with torch.set_grad_enabled(backward):
        exact = calls(copy.deepcopy(modules["eager"]).float(), random[:1].float())[0]()
    entrants = [
        Entrant(
            name,
            ROLES.get(name, "peer"),
            lambda module=module: calls(module),
            probe=calls(module.stock)[0] if isinstance(module, NoKernel) else None,
        )
        for name, module in modules.items()
    ]
    return entrants, Rules(floats_in, floats_in(exact), grad=backward)


def describe(figure: Figure) -> str:
    if not (figure.device and figure.wall):
        return f"{figure.name}: {figure.failure or figure.note}"
    return f"{figure.name} {figure.device.median:.1f} / {figure.wall.median:.1f}"


def main() -> None:
    gpu = find_gpu()
    print(f"{gpu.name}, torch {torch.__version__}. Device / wall time of a call, in µs.")
    for case in sys.argv[1:] or CASES:
        for label, entrants, rules in races(case):
            print(f"{label}: {', '.join(map(describe, race(gpu, entrants, rules)))}", flush=True)
        gpu.release()


if __name__ == "__main__":
    main()
