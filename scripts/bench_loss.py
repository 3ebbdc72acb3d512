"""Time the head and the loss, forward and backward, as docs/loss.md reports them.

    python scripts/bench_loss.py [TOKENSxHIDDENxVOCABULARY...]

It needs a GPU and Liger. Everything is in bfloat16, with random values.
"""

import argparse
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from kernelgen.benchmark.gpu import find_gpu
from kernelgen.benchmark.race import Entrant, Rules, race
from kernelgen.benchmark.referee import floats_in
from kernelgen.benchmark.results import Case, Results
from kernelgen.benchmark.run import versions
from kernelgen.benchmark.table import table
from kernelgen.templates.package.loss import linear_cross_entropy

SHAPES = ["8192x1024x151936", "8192x4096x128256"]
DEVICE, DTYPE = "cuda", torch.bfloat16


def entrants(tokens: int, width: int, vocabulary: int) -> list[Entrant]:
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

    def stock() -> Tensor:
        return both_ways(F.cross_entropy(F.linear(hidden, weight).float(), targets))

    # With fewer labels the loss is another, so that entrant is verified with all of them.
    whole = partial(fused, weight, targets)
    return [
        Entrant("stock", "stock", lambda: [stock]),
        Entrant("Liger", "peer", lambda: [lambda: both_ways(liger(weight, hidden, targets))]),
        Entrant("fused", "kernel", lambda: [whole]),
        Entrant("frozen head", "kernel", lambda: [partial(fused, weight.detach(), targets)]),
        Entrant("1/4 labels", "kernel", lambda: [partial(fused, weight, few)], probe=whole),
        Entrant("bare matmuls", "peer", lambda: [matmuls], probe=stock),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    gpu, rules, cases = find_gpu(), Rules(floats_in, graphs=False, grad=True), []
    torch.manual_seed(0)
    for shape in parser.parse_args().shapes:
        figures = race(gpu, entrants(*map(int, shape.split("x"))), rules)
        cases.append(Case("loss", shape, clock="wall", figures=figures))
    print(table(Results(True, "", "The head and the loss", gpu.name, versions(), tuple(cases), ())))


if __name__ == "__main__":
    main()
