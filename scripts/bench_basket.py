"""`kernelgen bench` for the configs in scripts/basket, as docs/performance.md reports it.

    python scripts/bench_basket.py write|run|report FOLDER [--chart FILE]

`write` makes the project of `optimize --train` for each config, and `run` times them on a GPU.
`report` prints the figures as one Markdown table, and draws the README's chart.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure as Canvas

import kernelgen
from kernelgen.benchmark import Case, Results
from kernelgen.benchmark.results import results_from
from kernelgen.benchmark.saved import FOLDER
from kernelgen.benchmark.table import heading
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.workflows.optimize import choose_kernels


class Run(NamedTuple):
    config: str
    only: str
    peers: str
    quantized: str | None = None


# A batch of two lets the 8B config train on an 80 GB card. Liger's experts autotune for minutes.
RUNS = (
    Run("qwen3-0.6b", "generate,decode,prefill:2", "liger,compile-model"),
    Run("qwen3-0.6b", "static,decode:16", "eager"),
    Run("qwen3-0.6b", "train:2", "liger,compile-model"),
    Run("qwen3-0.6b", "lora:2", "liger,compile-model"),
    Run("llama-3-8b", "generate,decode,prefill:2", "liger,compile-model"),
    Run("llama-3-8b", "static,decode:16", "eager"),
    Run("llama-3-8b", "train:2", "liger"),
    Run("llama-3-8b", "lora:2", "liger,compile-model"),
    Run("llama-3-8b", "generate,decode,prefill:2,lora:2", "liger", "nf4"),
    Run("gemma-3-1b", "generate,decode,prefill:2,train:2", "liger"),
    Run("qwen3-30b-a3b-12-layers", "generate,decode,prefill:2,train:2", "eager"),
    Run("modernbert-base", "prefill:2,train:2", "eager"),
)
TITLES = {
    "generate": "generate",
    "static": "generate, static route",
    "decode": "Decode step",
    "prefill": "Prefill",
    "train": "Training step",
    "lora": "LoRA's step",
}
# With each one's colour in the chart.
ENTRANTS = {"stock": "", "Liger": "#afb8c1", "torch.compile": "#e3b341", "kernel": "#1f6feb"}
LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
Rows = dict[tuple[str, str, str], dict[str, float]]  # by model, title and unit. Less is better


def write(folder: Path) -> None:
    """Without the check and the timing that `optimize` goes on to."""
    for config in dict.fromkeys(run.config for run in RUNS):
        options = ProjectOptions(Path(__file__).with_name("basket") / f"{config}.json")
        empty = start_draft(find_destination(folder / config, "basket", options))
        formats = tuple({run.quantized for run in RUNS if run.config == config and run.quantized})
        choose_kernels(empty, train=True, timed=False, formats=formats)[0].write()


def time(folder: Path, run: Run) -> Results:
    config, only, peers, quantized = run
    return kernelgen.bench(folder / config, only=[only], peers=[peers], quantized=quantized)


def saved_in(folder: Path) -> Iterator[Results]:
    for config in dict.fromkeys(run.config for run in RUNS):
        for path in (folder / config / FOLDER).glob("*.json"):
            yield results_from(json.loads(path.read_text()))


def rows_of(basket: list[Results]) -> Rows:
    def place(case: Case) -> tuple[str, int, float]:
        return case.shape.partition(" in ")[2], list(TITLES).index(case.subject), case.work

    rows: Rows = {}
    for results in basket:
        for case in sorted(results.cases, key=place):
            model = Path(results.model).stem if results.model.endswith(".json") else results.model
            model += f" in {place(case)[0].upper()}" * bool(place(case)[0])
            title = TITLES[case.subject]
            title += f", batch {case.work:.0f}" * (case.subject == "decode" and case.work > 1)
            tokens = case.work if case.subject in ("generate", "static") else 1
            timed = {f: time for f in case.figures if (time := f.time(case.clock))}
            rows[model, title, "ms"] = {f.name: t.median / 1e3 / tokens for f, t in timed.items()}
            if case.subject in ("train", "lora"):
                rows[model, "Its memory", f"GiB {title}"] = {
                    figure.name: (figure.peak_bytes or 0) / 2**30 for figure in timed
                }
    return rows


def table(rows: Rows) -> str:
    lines = [["Config", "Work", "Stock", "Liger", "`torch.compile`", "kernelgen"], ["---"] * 6]
    last = None
    for (model, title, unit), values in rows.items():
        best = min((values[name] for name in ENTRANTS if name in values), default=0)
        cells = [_cell(values, name, best) for name in ENTRANTS]
        lines.append([model * (model != last), f"{title}, {unit.split()[0]}", *cells])
        last = model
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(values: dict[str, float], name: str, best: float) -> str:
    if name not in values:
        return ""
    value = values[name]
    text = f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    text = f"**{text}**" if value == best else text
    return text if name == "stock" else f"{text} ({values['stock'] / value:.2f}x)"


def draw(rows: Rows, hardware: str, path: Path) -> None:
    """For `generate`, the static route is what `torch.compile` gives."""
    found = {(model, title): dict(values) for (model, title, _), values in rows.items()}
    models = list(dict.fromkeys(model for model, _ in found))
    for model in models:
        if static := found.get((model, TITLES["static"])):
            found[model, "generate"]["torch.compile"] = static["stock"]
    titles = [title for name, title in TITLES.items() if name != "static"]
    canvas = Canvas(figsize=(12, 4.8), layout="constrained")
    canvas.suptitle(f"Speed against stock Transformers (the line), on an {hardware}")
    panels = canvas.subplots(1, len(titles), sharey=True)
    for axes, title in zip(panels, titles, strict=True):
        for offset, name in zip((-0.28, 0, 0.28), list(ENTRANTS)[:0:-1], strict=True):
            gains = {
                place + offset: values["stock"] / values[name]
                for place, model in enumerate(models)
                if name in (values := found.get((model, title), {}))
            }
            label = "kernelgen" if name == "kernel" else name
            bars = axes.barh([*gains], [*gains.values()], 0.28, color=ENTRANTS[name], label=label)
            axes.bar_label(bars, fmt="%.2fx", fontsize=8, padding=2, bbox=LABEL_BOX)
        axes.axvline(1, color="#24292f", linewidth=0.8, zorder=0)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xlim=(0, 1.25 * axes.get_xlim()[1]), xticks=[], ylim=(len(models) - 0.5, -0.5))
        axes.set_yticks(range(len(models)), models, fontsize=9)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    canvas.savefig(path, dpi=130)


def report(folder: Path, chart: Path | None) -> None:
    basket = list(saved_in(folder))
    print(heading(basket[0]), table(rows_of(basket)), sep="\n\n")
    for results in basket:
        for case in results.cases:
            for reason in filter(
                None, [case.failure, *(f.failure or f.note for f in case.figures)]
            ):
                print(f"- {results.model}, {case.title}: {reason}")
    if chart:
        draw(rows_of(basket), basket[0].hardware, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["write", "run", "report"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    if arguments.what == "write":
        write(arguments.folder)
    elif arguments.what == "report":
        report(arguments.folder, arguments.chart)
    else:
        for run in RUNS:
            time(arguments.folder, run)


if __name__ == "__main__":
    main()
