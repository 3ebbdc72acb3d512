"""Time what `optimize` writes for the configs in scripts/basket, as docs/performance.md reports it.

    python scripts/bench_basket.py run FOLDER [CONFIG...] [--only WORKLOAD]...
    python scripts/bench_basket.py report FOLDER [--chart FILE]

`run` needs a GPU, and saves a file for each config. `report` prints them as one Markdown table.
"""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from matplotlib.figure import Figure as Canvas

import kernelgen
from kernelgen.benchmark import Case, Results, workloads
from kernelgen.benchmark.agenda import EAGER_WORKLOADS, MODEL_WORKLOADS
from kernelgen.benchmark.contenders import Contenders, load_kernel, load_stock, random_weights
from kernelgen.benchmark.gpu import Gpu, find_gpu
from kernelgen.benchmark.liger import apply_liger
from kernelgen.benchmark.results import results_from
from kernelgen.benchmark.run import versions
from kernelgen.benchmark.table import heading, one_line_summary
from kernelgen.core.errors import Refused
from kernelgen.loading.package import Package, open_package
from kernelgen.model import ModelSource
from kernelgen.plan.spec import Request
from kernelgen.recipes.catalog import recipes
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import Draft, start_draft
from kernelgen.workflows.optimize import LOSS, choose_kernels

BASKET = {path.stem: path for path in sorted(Path(__file__).with_name("basket").glob("*.json"))}
BATCH = 2  # so that the 8B config trains on an 80 GB card
TRAIN = "--train"
COLUMNS = {"stock": "Stock", "Liger": "Liger", "kernel": "`optimize`", TRAIN: "With `--train`"}
LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
TITLES = {
    "generate": "generate",
    "static": "generate, stock compiled",
    "prefill": "Prefill",
    "decode": "Decode step",
    "train": "Training step",
}


def write_packages(
    config: Path, folder: Path, formats: tuple[str, ...] = ()
) -> tuple[ModelSource, dict[str, Package]]:
    """What `optimize` writes by default, as "kernel", and with `--train`."""
    empty = start_draft(find_destination(folder, "basket", ProjectOptions(config)))
    drafts = {"kernel": choose_kernels(empty, train=False, timed=False, formats=formats)[0]}
    try:
        loss = [recipe for recipe in recipes() if recipe.name == LOSS]
        drafts[TRAIN] = drafts["kernel"].with_kernel(loss, Request())
    except Refused as refusal:
        print(refusal.message)

    def written(name: str, draft: Draft) -> Package:
        root = folder / name.lstrip("-")
        replace(draft, destination=replace(draft.destination, root=root)).write()
        kernelgen.build(root)
        return open_package(root)

    return empty.facts.source, {name: written(name, draft) for name, draft in drafts.items()}


def load(source: ModelSource, packages: dict[str, Package], gpu: Gpu) -> Contenders:
    weights = random_weights(source, gpu.device)
    stock, for_liger = (load_stock(source, weights, gpu.device) for _ in range(2))
    ours = {name: load_kernel(source, p, weights, gpu.device) for name, p in packages.items()}
    return Contenders(stock, ours.pop("kernel"), apply_liger(for_liger), ours)


def cases(models: Contenders, only: Sequence[str], gpu: Gpu) -> Iterator[Case]:
    for workload in only:
        if workloads.applies(workload, models.stock):
            variants = models.variants if workload == "train" else {}
            gpu.release()
            yield workloads.time_workload(workload, gpu, replace(models, variants=variants), ())


def run(folder: Path, name: str, only: Sequence[str], gpu: Gpu) -> None:
    results = Results(True, "", name, gpu.name, versions(), (), ())
    with tempfile.TemporaryDirectory() as scratch:
        models = load(*write_packages(BASKET[name], Path(scratch)), gpu)
        for case in cases(models, only, gpu):
            print(name, one_line_summary(case), flush=True)
            results = replace(results, cases=(*results.cases, case))
            (folder / f"{name}.json").write_text(json.dumps(asdict(results)))


def rows_of(results: Results) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each measure with its unit, and its value for the entrants that have one. Less is better."""
    for case in sorted(results.cases, key=lambda case: list(TITLES).index(case.subject)):
        tokens = case.work if case.subject in ("generate", "static") else 1
        times = {f.name: t.median / 1e3 / tokens for f in case.figures if (t := f.time(case.clock))}
        yield TITLES[case.subject], "ms", times
        if case.subject == "train":
            peaks = {f.name: f.peak_bytes / 2**30 for f in case.figures if f.peak_bytes}
            yield "Training memory", "GiB", peaks


def table(basket: Sequence[Results]) -> str:
    rows = [["Config", "Work", *COLUMNS.values()], ["---"] * (2 + len(COLUMNS))]
    for results in basket:
        for index, (title, unit, values) in enumerate(rows_of(results)):
            best = min((values[name] for name in COLUMNS if name in values), default=0)
            cells = [_cell(values, name, best) for name in COLUMNS]
            rows.append([results.model * (index == 0), f"{title}, {unit}", *cells])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *(note for results in basket for note in _notes(results))])


def _notes(results: Results) -> Iterator[str]:
    """What the table can't show: a batch that had to be halved, and why a cell is empty."""
    for case in results.cases:
        where = f"{results.model}, {case.subject}"
        if case.subject in ("prefill", "train") and case.shape != f"{BATCH}x2048":
            yield f"- {where}: only {case.shape} fitted in memory."
        for figure in case.figures:
            if reason := figure.failure or figure.note:
                yield f"- {where}, {figure.name}: {reason}"


def _cell(values: dict[str, float], name: str, best: float) -> str:
    if name not in values:
        return ""
    value = values[name]
    text = f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    text = f"**{text}**" if value == best else text
    return text if name == "stock" else f"{text} ({values['stock'] / value:.2f}x)"


def draw(basket: Sequence[Results], path: Path) -> None:
    found = {(r.model, title): values for r in basket for title, _, values in rows_of(r)}
    titles = ["generate", "Prefill", "Decode step", "Training step", "Training memory"]
    bars = {"kernel": ("kernelgen", "#1f6feb"), "Liger": ("Liger", "#afb8c1")}
    canvas = Canvas(figsize=(12, 3.8), layout="constrained")
    canvas.suptitle(f"Gain over stock Transformers (the line), on an {basket[0].hardware}")
    panels = canvas.subplots(1, len(titles), sharey=True)
    for axes, title in zip(panels, titles, strict=True):
        for offset, (name, (label, colour)) in zip((-0.2, 0.2), bars.items(), strict=True):
            gains = {}
            for place, results in enumerate(basket):
                values = found.get((results.model, title), {})
                value = values.get(TRAIN if name == "kernel" and TRAIN in values else name)
                gains |= {place + offset: values["stock"] / value} if value else {}
            drawn = axes.barh(list(gains), list(gains.values()), 0.4, color=colour, label=label)
            axes.bar_label(drawn, fmt="%.2fx", fontsize=8, padding=2, bbox=LABEL_BOX)
        axes.axvline(1, color="#24292f", linewidth=0.8, zorder=0)
        axes.set_title(title + " (--train)" * title.startswith("Training"), fontsize=10, loc="left")
        axes.set(xlim=(0, 1.25 * axes.get_xlim()[1]), xticks=[], ylim=(len(basket) - 0.5, -0.5))
        axes.set_yticks(range(len(basket)), [results.model for results in basket], fontsize=9)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    canvas.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["run", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("configs", nargs="*", default=list(BASKET))
    parser.add_argument("--only", action="append", choices=MODEL_WORKLOADS)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_intermixed_args()
    if arguments.what == "report":
        files = [arguments.folder / f"{name}.json" for name in arguments.configs]
        basket = [results_from(json.loads(file.read_text())) for file in files]
        print(heading(basket[0]), table(basket), sep="\n\n")
        if arguments.chart:
            draw(basket, arguments.chart)
        return
    logging.getLogger("kernels").setLevel(logging.ERROR)
    workloads.SIZES = workloads.Sizes(batch=BATCH)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.configs:
        run(arguments.folder, name, arguments.only or EAGER_WORKLOADS, find_gpu())


if __name__ == "__main__":
    main()
