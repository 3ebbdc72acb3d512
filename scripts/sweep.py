"""Try the norm and the norm + MLP fusion on every causal model type that Transformers ships.

    python scripts/sweep.py results.jsonl [TYPE...] [--table docs/model-types.md]

Each attempt passes `check`'s model group under Triton's interpreter, is refused with a reason, or
is broken. Types that the results file has are skipped, so a stopped sweep resumes.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_OFFLINE="1")

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kernelgen
import kernelgen.scaffold.draft
from kernelgen.checks.runner import check_here
from kernelgen.errors import UsageError, one_line
from kernelgen.model import resolve_model
from kernelgen.package import open_package
from kernelgen.plan.chain import feeding_pairs
from kernelgen.plan.facts import Facts, pattern_of
from kernelgen.project import open_project

SECONDS = 600
Outcome = tuple[str, str]  # passed, refused or broken; and the recipe, or the reason


def sweep_type(model_type: str) -> dict:
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(SECONDS)
    try:
        facts = Facts(resolve_model(model_type))
        pairs = _norm_mlp_pairs(facts)
    except UsageError as error:
        refusal = ("refused", error.message)
        return {
            "type": model_type,
            "twin": False,
            "dense": False,
            "norm": refusal,
            "fusion": refusal,
        }

    def new(recipe: str) -> Outcome:
        return _attempt(facts, lambda out: kernelgen.new(recipe, model=model_type, out=out))

    kinds = ["rmsnorm", "layernorm"]
    if not any("rms" in cls.__name__.lower() for cls in facts.paths_by_class):
        kinds.reverse()
    norm = new(kinds[0])
    if norm[0] == "refused" and (other := new(kinds[1]))[0] != "refused":
        norm = other

    fusion: Outcome = ("refused", "No norm feeds a sibling MLP module.")
    dense = False
    if pairs:
        paths, dense = pairs[0]
        fusion = _attempt(facts, lambda out: kernelgen.fuse(paths, model=model_type, out=out))
        dense &= "also uses" not in fusion[1]
    return {"type": model_type, "twin": True, "dense": dense, "norm": norm, "fusion": fusion}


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
            found.append(([f"{parent}.{first}", f"{parent}.{second}"], dense and len(inside) > 1))
    return sorted(found, key=lambda pair: not pair[1])


def _attempt(facts: Facts, write: Callable[[Path], object]) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            try:
                write(Path(scratch))
            except UsageError as error:
                return "refused", error.message
            results = check_here(open_package(scratch), facts.source)
        except (Exception, _TimedOut) as error:
            return "broken", one_line(error)
        status = {result.name: result.status for result in results}
        for result in results:
            if result.status == "failed" or (
                status["logits"] != "passed" and result.name == "logits"
            ):
                return "broken", f"{result.name}: {result.detail}"
        return "passed", open_project(Path(scratch)).kernels[0].recipe


class _TimedOut(BaseException):
    """Not an Exception, or a check would take it for the kernel's."""


def _time_out(*_: object) -> None:
    raise _TimedOut(f"over {SECONDS} s")


def table(rows: list[dict]) -> str:
    twins = [row for row in rows if row["twin"]]
    dense = [row for row in rows if row["dense"]]
    norms = sum(row["norm"][0] == "passed" for row in twins)
    fused = sum(tuple(row["fusion"]) == ("passed", "norm-mlp") for row in dense)
    broken = Counter(row[kind][0] for row in rows for kind in ("norm", "fusion"))["broken"]

    def share(label: str, count: int, of: list[dict]) -> str:
        return f"| {label} | {count} of {len(of)} | {count / max(1, len(of)):.0%} |"

    def cell(outcome: Outcome) -> str:
        status, detail = outcome
        text = " ".join(detail.split()).replace("|", "/")
        return f"**passed** ({text})" if status == "passed" else f"{status}: {text}"

    return "\n".join(
        [
            "# Model types",
            "",
            f"Every causal model type of Transformers {transformers.__version__}, at its default "
            "config. A pass means that\nthe generated package passed `check`'s `model` group on "
            "the CPU, under Triton's interpreter.\n`(chain)` is a composed forward with no Triton "
            "body. To write this page again:",
            "",
            "```sh\npython scripts/sweep.py results.jsonl --table docs/model-types.md\n```",
            "",
            "| | Types | Share |\n|---|---|---|",
            share("Have a twin", len(twins), rows),
            share("The norm passes, of those", norms, twins),
            share("The fusion passes in Triton, where a norm feeds only a dense MLP", fused, dense),
            f"| Broken attempts | {broken} | |",
            "",
            "| Type | Norm | Norm + MLP |\n|---|---|---|",
            *(f"| `{r['type']}` | {cell(r['norm'])} | {cell(r['fusion'])} |" for r in rows),
            "",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--table", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_intermixed_args()

    logging.disable(logging.WARNING)
    arguments.results.touch()
    rows = {row["type"]: row for row in map(json.loads, arguments.results.read_text().splitlines())}
    remaining = [name for name in arguments.types if name not in rows]
    # A fork a type: imports are paid once, and Transformers slows with each model it has imported.
    with multiprocessing.get_context("fork").Pool(arguments.jobs, maxtasksperchild=1) as pool:
        for row in pool.imap_unordered(sweep_type, remaining):
            rows[row["type"]] = row
            with arguments.results.open("a") as results:
                print(json.dumps(row), file=results)
            print(f"{row['type']}: norm {row['norm'][0]}, fusion {row['fusion'][0]}", flush=True)

    if arguments.table:
        arguments.table.write_text(table([rows[name] for name in sorted(rows)]))
    return any(row[kind][0] == "broken" for row in rows.values() for kind in ("norm", "fusion"))


if __name__ == "__main__":
    raise SystemExit(main())
