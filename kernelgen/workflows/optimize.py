"""`optimize`: from a model's name to one checked package of all the kernels that pay."""

import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..benchmark import Results, bench
from ..checks import Report, warm_worker
from ..core.card import find_snippet
from ..core.errors import KernelgenError, Refused, UsageError
from ..core.project import StrPath, open_project, read_text
from ..model.hub_config import is_url, repo_of_url
from ..plan.formats import parse_formats
from ..plan.spec import Request
from ..recipes.catalog import covers, recipes
from ..scaffold.destination import ProjectOptions, find_destination
from ..scaffold.draft import Draft, start_draft
from .candidates import LAYER, Candidate, candidates
from .remainder import left_to_derive
from .weights import check_with_weights

log = logging.getLogger(__name__)

LOSS = "fused-loss"  # the recipe that only `train` adds


@dataclass(frozen=True)
class Optimized:
    root: Path
    layers: tuple[str, ...]
    dropped: Mapping[str, str]  # what was no faster or didn't fit, with the figures or the reason
    snippet: str
    report: Report
    speed: Results | None  # None without a GPU, or when the check failed
    model_options: tuple[str, ...] = ()  # what a command on the project needs, to load its model

    @property
    def ok(self) -> bool:
        return self.report.ok and (self.speed is None or self.speed.ok)


def optimize(
    model: StrPath,
    *,
    out: StrPath | None = None,
    train: bool = False,
    trust_remote_code: bool = False,
    inputs: StrPath | None = None,
    quantized: Sequence[str] = (),
) -> Optimized:
    """Write, build and check one project with every kernel that fits `model`.

    With a GPU it is timed too, and kernels that are no faster than stock are left out.
    `train` adds the fused loss, which saves most of a training step's memory.
    `quantized` names formats of weights to read, for a model that is quantised as it loads.
    """
    formats = parse_formats(quantized)
    options = ProjectOptions(model, trust_remote_code=trust_remote_code, inputs=inputs)
    name = _project_name(str(model))
    destination = find_destination(out or name, name, options)
    if destination.project:
        raise UsageError(
            f"There is a project at {destination.root} already.", "Choose another with --out."
        )
    empty = start_draft(destination)
    log.info("Looking for kernels that fit %s", empty.facts.source.name)
    has_gpu = torch.cuda.is_available()
    with warm_worker() as workers:
        for worker in workers:  # they do their imports while the kernels are written
            worker.start()
        draft, dropped = choose_kernels(empty, train=train, timed=has_gpu, formats=formats)
        written = draft.write()
        report = check_with_weights(written.root, empty.facts.source)
    speed = None
    if has_gpu and report.ok:
        speed = _timed(written.root, draft, "layers", "model")
    snippet = find_snippet(read_text(open_project(written.root).card))
    return Optimized(
        written.root, written.layers, dropped, str(snippet), report, speed, written.model_options
    )


def choose_kernels(
    empty: Draft, *, train: bool, timed: bool, formats: tuple[str, ...] = ()
) -> tuple[Draft, dict[str, str]]:
    """A draft with the kernels to write, and the reason for each that was left out."""
    offered = [
        replace(c, request=replace(c.request, quantized=formats)) if c.recipe.reads_formats else c
        for c in candidates(empty.facts)
        if c.recipe and c.recipe.name != LOSS
    ]
    layers = [c for c in offered if c.recipe and c.recipe.name == LAYER]
    parts = [
        c for c in offered if c not in layers and not c.request.chain
    ]  # a fusion moves weights
    offered = [*layers, *map(_with_stock_names, parts)]
    draft, chosen = _fill(empty, offered)
    draft, derived = _fill(draft, list(left_to_derive(draft)))
    chosen |= derived
    dropped = _not_paying(draft) if timed and chosen else {}
    if dropped:  # a layer's kernel that goes leaves room for those of its parts
        slow = [chosen[layer] for layer in dropped]
        draft, _ = _fill(empty, [c for c in (*offered, *derived.values()) if c not in slow])
    if train:
        try:
            draft = draft.with_kernel([r for r in recipes() if r.name == LOSS], Request())
        except Refused as refusal:
            dropped[LOSS] = refusal.message
    if not any(kernel.recipe.name == LAYER for kernel in draft.kernels):
        reason = "Only a whole layer's kernel reads these weights, and the package has none."
        dropped |= dict.fromkeys(empty.facts.formats(formats), reason)
    if not draft.kernels:
        raise Refused(
            f"No recipe gives {empty.facts.source.name} a kernel that is both right and faster.",
            f"See why: {empty.facts.scan_command}",
        )
    return draft, dropped


def _with_stock_names(candidate: Candidate) -> Candidate:
    """The attention recipe refuses `keep_projections`, so it drops out."""
    return replace(
        candidate, request=replace(candidate.request, stock_names=True, keep_projections=True)
    )


def _is_in_a_layer(draft: Draft, candidate: Candidate) -> bool:
    """Whether a whole layer's kernel does all of this candidate's work already."""
    facts = draft.facts
    layers = [kernel for kernel in draft.kernels if kernel.recipe.name == LAYER]
    if not layers or candidate.recipe is None:
        return False
    if candidate.recipe.instead_of:
        kinds = {part.kind for layer in layers for part in layer.context["found"].parts}
        return candidate.recipe.instead_of in kinds
    covered = {path for layer in layers for path in covers(facts, layer, [])}
    replaces = candidate.request.replaces
    return bool(replaces) and covered >= {*facts.paths_by_class[facts.find_class(str(replaces))]}


def _fill(empty: Draft, offered: Sequence[Candidate]) -> tuple[Draft, dict[str, Candidate]]:
    """Takes each candidate that proves right beside those before it."""
    draft, chosen = empty, {}
    for candidate in offered:
        recipe = candidate.recipe
        taken = {kernel.recipe.name for kernel in draft.kernels}
        if recipe is None or candidate.refusal or recipe.instead_of in taken:
            continue
        if _is_in_a_layer(draft, candidate):
            continue
        try:
            draft = draft.with_kernel([recipe], candidate.request)
        except UsageError as error:
            log.debug("%s", error.message)
        else:
            chosen[draft.kernels[-1].layer] = candidate
    return draft, chosen


def _not_paying(draft: Draft) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        elsewhere = replace(draft.destination, root=Path(scratch))
        replace(draft, destination=elsewhere).write()
        try:
            timed = _timed(Path(scratch), draft, "layers")
        except KernelgenError as error:
            log.warning("Keeping every kernel, as they couldn't be timed: %s", error.message)
            return {}
    return {verdict.layer: verdict.reason for verdict in timed.verdicts if verdict.pays is False}


def _timed(root: Path, draft: Draft, *only: str) -> Results:
    source = draft.facts.source
    return bench(
        root,
        model=source.code_folder,
        only=only,
        peers=["eager"],
        trust_remote_code=source.has_own_code,
    )


def _project_name(model: str) -> str:
    """`qwen3-0-6b-kernels`, from an id, a URL or a path."""
    model = model.strip()
    path = re.sub(
        r"([/\\]config\.json)?[/\\]*$", "", repo_of_url(model) if is_url(model) else model
    )
    words = re.findall(r"[a-z0-9]+", re.split(r"[/\\]", path)[-1].lower().removesuffix(".json"))
    if not words or not words[0][0].isalpha():
        words.insert(0, "model")
    return "-".join([*words, "kernels"])
