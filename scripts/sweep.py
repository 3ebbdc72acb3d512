"""Try recipes on the model types that Transformers ships: the causal ones, or those named.

    python scripts/sweep.py results.jsonl [TYPE|GROUP...] [--try NAME]... [--only CHECK]...
                            [--gpu] [--jobs N] [--again] [--table FILE]

GROUP is causal, masked-lm, seq2seq, image-text or audio. NAME is `twin` (only build one), `norm`,
`fusion`, `optimize` (all that it would choose), `generate` (the decoder layer's CUDA graph) or any
recipe of `kernelgen new`. Each attempt passes its checks, is refused with a reason, or is broken.
The checks run under Triton's interpreter, or with `--gpu` on the card. Attempts that the results
file has are skipped, so a stopped sweep resumes; `--again` repeats those that didn't pass. Results
files are joined with `cat`, and the later line wins. `--table` tries nothing: it writes the page
for the file.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

os.environ.update(  # Triton and torch read these as they are imported
    {"TRITON_INTERPRET": "0"}
    if "--gpu" in sys.argv
    else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
)
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_OFFLINE="1")
os.environ.update(OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")

import torch
import transformers
from sweep_results import GROUPS, Outcome, Row, read_rows, table

from kernelgen.checks.harness.machine import is_healthy
from kernelgen.checks.runner import check_here
from kernelgen.core.errors import UsageError, one_line
from kernelgen.loading.package import open_package
from kernelgen.model import resolve_model
from kernelgen.model.source import from_type
from kernelgen.plan.chain import feeding_pairs, find_chain
from kernelgen.plan.facts import Facts, pattern_of
from kernelgen.plan.spec import KernelSpec, Request
from kernelgen.recipes.catalog import find_recipe, recipes
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import Draft
from kernelgen.workflows.optimize import choose_kernels

GPU = "--gpu" in sys.argv
SECONDS = 1800
# Transformers slows with each model that it imports. A fork is cheap, but CUDA doesn't survive one.
START, TYPES_A_PROCESS = ("spawn", 25) if GPU else ("fork", 10)
CHECKS = {"fused-loss": ["loss"]}  # for the others, the model group
Task = tuple[str, list[str]]  # a type, or `type:Class`; and what to try on it


def run_all(tasks: Sequence[Task], checks: Sequence[str], results: Path, jobs: int) -> None:
    gc.freeze()  # or each fork would walk, and so copy, every object that the imports made
    context: Any = multiprocessing.get_context(START)
    taken, workers = context.Value("i"), []
    while workers or taken.value < len(tasks):
        while len(workers) < min(jobs, len(tasks) - taken.value):
            workers.append(context.Process(target=_work, args=(tasks, taken, checks, results)))
            workers[-1].start()
        wait([worker.sentinel for worker in workers])
        workers = [worker for worker in workers if worker.is_alive()]


def _work(tasks: Sequence[Task], taken: Any, checks: Sequence[str], results: Path) -> None:
    logging.disable(logging.WARNING)
    for _ in range(TYPES_A_PROCESS):
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(tasks):
            return
        started, (kind, names) = time.monotonic(), tasks[index]
        row = sweep_type(checks, kind, names)
        with results.open("a") as file:
            file.write(json.dumps(row) + "\n")
        for name in names:
            seconds = time.monotonic() - started
            print(f"{kind}: {name} {row[name][0]} ({row[name][1]}) {seconds:.0f} s", flush=True)
        if not is_healthy():
            return


def sweep_type(checks: Sequence[str], kind: str, names: Sequence[str]) -> Row:
    """A row has each attempt's outcome, under its name, and where it ran, under `NAME on`."""
    card = torch.cuda.get_device_name() if GPU else "Triton's interpreter"
    ran_on = f"{card}, torch {torch.__version__.partition('+')[0]}"
    row: Row = {"type": kind, **{f"{name} on": ran_on for name in names}}
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(SECONDS)
    try:
        source = from_type(*kind.split(":")) if ":" in kind else resolve_model(kind)
        facts = Facts(source, kind.rpartition(":")[2])
        row["idle"] = facts.twin.idle
        facts.modules  # noqa: B018  (every recipe needs the true-size model too)
    except UsageError as error:
        return row | dict.fromkeys([*names, "twin"], ("refused", error.message))
    except (Exception, _TimedOut) as error:
        return row | dict.fromkeys([*names, "twin"], ("broken", one_line(error)))
    row["twin"] = "passed", ", ".join(facts.twin.inputs())
    for name in names:
        if name == "norm":
            row[name] = _norm(facts, checks)
        elif name == "fusion":
            row[name], row["dense"] = _fusion(facts, checks)
        elif name == "optimize":
            row[f"{name} in full"] = not checks
            row[name] = attempt(
                facts,
                checks or ["model", "layer"],
                lambda empty: choose_kernels(empty, train=False, timed=False)[0],
            )
        elif name == "generate":
            row[name] = _new(facts, ["generate"], "decoder-layer")
        elif name != "twin":
            row[name] = _new(facts, checks, name)
    signal.alarm(0)
    return row


def _new(facts: Facts, checks: Sequence[str], name: str) -> Outcome:
    chosen = [find_recipe(name)]
    return attempt(facts, checks, lambda empty: empty.with_kernel(chosen, Request()))


def _norm(facts: Facts, checks: Sequence[str]) -> Outcome:
    kinds = ["rmsnorm", "layernorm"]
    if not any("rms" in cls.__name__.lower() for cls in facts.paths_by_class):
        kinds.reverse()
    first = _new(facts, checks, kinds[0])
    if first[0] == "refused" and (other := _new(facts, checks, kinds[1]))[0] != "refused":
        return other
    return first


def _fusion(facts: Facts, checks: Sequence[str]) -> tuple[Outcome, bool]:
    """With whether a norm feeds only a dense MLP."""
    if not (pairs := _norm_mlp_pairs(facts)):
        return ("refused", "No norm feeds a sibling MLP module."), False
    (parent, *names), dense = pairs[0]
    fusions = [recipe for recipe in recipes() if recipe.command == "fuse"]

    def fused(empty: Draft) -> Draft:
        return empty.with_kernel(fusions, Request(chain=find_chain(facts, parent, names)))

    found = attempt(facts, checks, fused)
    return found, dense and "also uses" not in found[1]


def _norm_mlp_pairs(facts: Facts) -> list[tuple[list[str], bool]]:
    """Judged by names, not by the recipes, so that their misses count. Dense pairs come first."""
    found = []
    for parent, first, second in feeding_pairs(facts):
        norms, mlps = (
            [
                module
                for path, module in facts.modules.items()
                if pattern_of(path) == f"{parent}.{name}"
            ]
            for name in (first, second)
        )
        if not (norms and mlps and "norm" in type(norms[0]).__name__.lower()):
            continue
        if re.search("mlp|feed_?forward|ffn|moe", second) or type(mlps[0]).__name__.endswith("MLP"):
            inside = {name for mlp in mlps for name, _ in mlp.named_modules()}
            dense = not any(re.search("expert|router", name) for name in inside)
            found.append(([parent, first, second], dense and len(inside) > 1))
    return sorted(found, key=lambda pair: not pair[1])


def attempt(facts: Facts, checks: Sequence[str], fill: Callable[[Draft], Draft]) -> Outcome:
    """Write the project that `fill` makes, with a twin that is built already, and `check` it."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            try:
                draft = fill(Draft(find_destination(scratch, "swept", ProjectOptions()), facts))
                draft.write()
            except UsageError as error:
                return "refused", error.message
            written = ", ".join(map(_described, draft.kernels))
            only = checks or CHECKS.get(written, ["model"])
            results = check_here(open_package(scratch), facts.source, only=only)
        except (Exception, _TimedOut) as error:
            return "broken", one_line(error)
    needed = CHECKS.get(written, ["logits"])  # these may not be skipped
    for result in results:
        if checks == ["generate"] and result.status == "skipped":
            return "refused", result.detail
        if result.status == "failed" or (result.status != "passed" and result.name in needed):
            return "broken", f"{result.name}: {result.detail}"
    return "passed", written


def _described(kernel: KernelSpec) -> str:
    parts = kernel.context["found"].parts if kernel.recipe.name == "decoder-layer" else ()
    mixers = sorted({part.kind for part in parts} & {"mixer", "convolution"})
    return kernel.recipe.name + "".join(f" with its {kind}" for kind in mixers)


class _TimedOut(BaseException):
    """Not an Exception, or a check would take it for the kernel's."""


def _time_out(*_: object) -> None:
    raise _TimedOut(f"over {SECONDS} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", default=["causal"])
    known = ["twin", "norm", "fusion", "optimize", "generate"]
    known += [r.name for r in recipes() if r.command == "new" and not r.last_resort]
    parser.add_argument("--try", dest="names", action="append", choices=known)
    parser.add_argument("--only", action="append", help="checks or groups, in place of the usual")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_intermixed_args()
    arguments.results.touch()
    rows = read_rows(arguments.results)
    if arguments.table:
        arguments.table.write_text(table(rows, transformers.__version__))
        return 0
    if GPU and not torch.cuda.is_available():
        parser.error("--gpu needs a GPU")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    names, checks = arguments.names or ["norm", "fusion"], arguments.only or []
    kinds = list(dict.fromkeys(k for word in arguments.types for k in GROUPS.get(word, [word])))

    def due(row: Row) -> list[str]:
        return [n for n in names if n not in row or (arguments.again and row[n][0] != "passed")]

    tasks = [(kind, due(rows[kind])) for kind in kinds if due(rows[kind])]
    if len(tasks) > 10 and not GPU:  # the forks inherit what a first attempt imports and caches
        logging.disable(logging.WARNING)
        sweep_type(checks, "llama", names)
    run_all(tasks, checks, arguments.results, arguments.jobs)
    rows = read_rows(arguments.results)
    for kind in (lost := [kind for kind in kinds if not rows[kind].keys() >= {*names}]):
        print(f"{kind}: its process died")
    return bool(lost) or any(rows[kind][name][0] == "broken" for kind in kinds for name in names)


if __name__ == "__main__":
    raise SystemExit(main())
