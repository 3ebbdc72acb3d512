"""`new --from` on KernelBench's levels 1 and 2, for the figures in docs/deriving.md.

    python scripts/bench_kernelbench.py write|check|time CLONE FOLDER [--seed N]

CLONE is a checkout of github.com/ScalingIntelligence/KernelBench. `write` makes a project for each
problem, and `check` compares each with the original at reduced sizes. `time` needs a GPU, and runs
`kernelgen bench` on some of those that got Triton, at their own sizes.
"""

import argparse
import logging
import random
import re
import statistics
from pathlib import Path

import kernelgen
from kernelgen.benchmark.table import one_line_summary
from kernelgen.checks import warm_worker
from kernelgen.core.project import open_project

CHECKS = ("forward", "backward", "launches")
SAMPLE = 20


def problems(clone: Path) -> dict[str, Path]:
    """By names such as `l2-019`."""
    paths = clone.glob("KernelBench/level[12]/*.py")
    found = {f"l{p.parent.name[-1]}-{int(re.split('_', p.name)[0]):03}": p for p in paths}
    return dict(sorted(found.items()))


def derived_in(folder: Path) -> list[Path]:
    roots = sorted(path.parent for path in folder.glob("*/kernelgen.toml"))
    return [root for root in roots if open_project(root).kernels[0].recipe == "derived"]


def write(clone: Path, folder: Path) -> None:
    """The log says why a problem, or a step of one, gets no Triton."""
    logging.basicConfig(format="  %(message)s")
    for name, path in problems(clone).items():
        if not (folder / name).exists():
            print(name, path.stem, flush=True)
            kernelgen.new(name, from_=f"{path}:Model", out=folder / name)
    print(f"{len(derived_in(folder))} got Triton.")


def check(folder: Path) -> None:
    with warm_worker():
        for root in derived_in(folder):
            report = kernelgen.check(root, only=CHECKS)
            others = [
                f"{c.name} {c.status}: {c.detail}" for c in report.checks if c.status != "passed"
            ]
            print(root.name, *others or ["passed"], flush=True)


def time(folder: Path, seed: int) -> None:
    ratios: dict[str, list[float]] = {"forward": [], "with backward": []}
    for root in random.Random(seed).sample(derived_in(folder), SAMPLE):
        for case in kernelgen.bench(root, peers=["compile"]).cases:
            print(root.name, one_line_summary(case), flush=True)
            kernel, peer = (case.best("device", role) for role in ("kernel", "peer"))
            if ratio := case.ratio(peer, kernel, "device"):
                ratios["with backward" if "backward" in case.shape else "forward"].append(ratio)
    for kind, found in ratios.items():
        mean = statistics.geometric_mean(found)
        print(f"{kind}: {mean:.2f} of torch.compile's device time, over {len(found)} problems")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["write", "check", "time"])
    parser.add_argument("clone", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.what == "write":
        write(arguments.clone, arguments.folder)
    elif arguments.what == "check":
        check(arguments.folder)
    else:
        time(arguments.folder, arguments.seed)


if __name__ == "__main__":
    main()
