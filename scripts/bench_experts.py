"""Time the experts of `moe-experts` on a GPU, without their router: the figures in docs/experts.md.

    python scripts/bench_experts.py [MODEL...] [--liger]

Each case is verified and timed as `kernelgen bench` does.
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
from kernelgen.benchmark.race import Entrant, Rules, race
from kernelgen.benchmark.referee import floats_in
from kernelgen.benchmark.results import Case, Results, Role
from kernelgen.benchmark.run import versions
from kernelgen.benchmark.table import table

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


def time_case(gpu: Gpu, experts: Any, tokens: int, backward: bool, liger: bool) -> Case:
    count = len(experts.down_proj)
    # With few tokens each call chooses other experts, or their weights would be found in L2.
    problems = [problem(experts.config, count, tokens) for _ in range(16 if tokens <= 16 else 1)]
    precise = copy.deepcopy(experts).float()
    precise.config._experts_implementation = "eager"
    wide = tuple(t.float() if t.is_floating_point() else t for t in problems[0])
    exact = run(as_stock(precise), precise, wide, backward)
    del precise, wide

    def entrant(name: str, role: Role, call: Experts) -> Entrant:
        return Entrant(
            name, role, lambda: [partial(run, call, experts, p, backward) for p in problems]
        )

    entrants = [entrant("stock", "stock", as_stock(experts)), entrant("kernel", "kernel", experts)]
    if tokens <= 256:
        entrants.append(
            Entrant("reading the chosen weights", "limit", partial(_sums, experts, problems))
        )
    elif liger:
        entrants.append(entrant("Liger", "peer", as_liger(experts)))
    figures = race(gpu, entrants, Rules(floats_in, exact, grad=backward))
    return Case("experts", f"{tokens}{'+backward' * backward}", figures=figures)


def _sums(experts: Any, problems: list[tuple[Tensor, ...]]) -> list[Call]:
    """Each reads as many bytes as the chosen experts hold."""
    each = sum(weight[0].nbytes for weight in experts.parameters())
    chosen = statistics.mean(len(index.unique()) for _, index, *_ in problems)
    size = int(each * chosen) // 1024 * 1024
    buffers = torch.randn(1 + 2**28 // size, size // 4, device="cuda")  # more than L2 holds
    return [buffer.sum for buffer in buffers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--liger", action="store_true", help="for Qwen3. It autotunes for minutes")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"choose from {', '.join(MODELS)}, not {', '.join(unknown)}")
    gpu = find_gpu()
    torch.manual_seed(0)
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            experts = load_experts(MODELS[name], Path(scratch))
            liger = options.liger and name.startswith("qwen3")
            cases = tuple(time_case(gpu, experts, *case, liger) for case in CASES)
        print(table(Results(True, "", name, gpu.name, versions(), cases, ())), flush=True)


if __name__ == "__main__":
    main()
