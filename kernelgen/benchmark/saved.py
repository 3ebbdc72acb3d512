"""Figures kept under a project's benchmarks/: a file for each model and GPU, tied to one build."""

import json
import re
from dataclasses import asdict, replace
from pathlib import Path

from ..core.files import write_files
from ..core.project import Project, read_text
from .payoff import with_cases
from .results import Results, results_from
from .table import markdown

FOLDER = "benchmarks/results"


def build_id(project: Project) -> str:
    """The hash of the sources, which ends the id of every variant in build/."""
    found = project.root.glob("build/*/metadata.json")
    hashes = {json.loads(read_text(path))["id"].rpartition("_")[2] for path in found}
    return "+".join(sorted(hashes))


def save(project: Project, results: Results) -> None:
    """Earlier cases stay, if they are of the same build, model, GPU and library versions."""
    path = _path(project, results)
    before = {path.name: path.read_bytes()} if path.exists() else {}
    earlier = _read(path)
    if earlier and _conditions(earlier) == _conditions(results):
        # Drop cases that couldn't run: their titles can differ, so a good run wouldn't replace one.
        kept = [case for case in earlier.cases if not (case.failure or case.failed("stock"))]
        results = with_cases(replace(results, cases=tuple(kept)), results.cases)
    text = json.dumps(asdict(results), indent=2) + "\n"
    write_files(path.parent, {path.name: text.encode()}, before)


def save_chart(project: Project, results: Results) -> Path:
    """Draw all that is saved for this model and GPU."""
    from .chart import draw

    path = _path(project, results)
    draw(_read(path) or results, path.with_suffix(".png"))
    return path.with_suffix(".png")


def card_section(project: Project, build: str | None = None) -> str | None:
    """The card's figures for this build, or else for build/. None if a kernel failed in them."""
    build = build or build_id(project)
    runs = map(_read, sorted((project.root / FOLDER).glob("*.json")))
    ours = [run for run in runs if run and run.build == build]
    tables = [markdown(run) for run in ours]
    if not any(tables) or any(case.failed("kernel") for run in ours for case in run.cases):
        return None
    method = (
        "Medians from `kernelgen bench` for this build, with random weights. Device time is taken "
        "in a CUDA graph; wall time includes the host. The speed-up is over stock eager."
    )
    return "\n\n".join(["## Speed", method, *filter(None, tables)])


def _path(project: Project, results: Results) -> Path:
    name = re.sub(r"[^a-z0-9.]+", "-", f"{results.model[-100:]} on {results.hardware}".lower())
    return project.root / FOLDER / f"{name.strip('-.')}.json"


def _read(path: Path) -> Results | None:
    try:
        return results_from(json.loads(path.read_text(encoding="utf-8-sig")))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def _conditions(results: Results) -> tuple[object, ...]:
    return results.build, results.model, results.hardware, results.versions
