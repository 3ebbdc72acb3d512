"""`scan`: where a model's work lies, which kernels can take it over, and why the rest can't."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..core.errors import KernelgenError, Refused, UsageError
from ..core.project import StrPath
from ..model.work import count_work
from ..plan.conflicts import replaced_paths
from ..plan.facts import Facts, pattern_of
from ..plan.names import class_name
from ..recipes.catalog import covers, launches_saved, recipes
from ..scaffold.destination import Destination, ProjectOptions
from ..scaffold.draft import Draft, start_draft
from .candidates import LAYER, Candidate, candidates
from .ranking import Part, Shares, rank

log = logging.getLogger(__name__)

LEAST_TO_DERIVE = 0.01  # of the model's work. Deriving a kernel and proving it takes seconds


@dataclass(frozen=True)
class Finding:
    target: str  # a class, a chain of siblings, or a registered function
    paths: tuple[str, ...]  # patterns
    recipe: str | None = None
    command: str | None = None  # writes the kernel, or a scaffold if no recipe fits
    reason: str | None = None  # why no recipe applies
    launches_saved: int | None = None  # in the whole model, for each token decoded
    decode_share: float | None = None  # of the stock model's time, with a GPU
    prefill_share: float | None = None


@dataclass(frozen=True)
class Scan:
    model: str
    findings: tuple[Finding, ...]
    parts: tuple[Part, ...] = ()  # largest first. Empty if the work couldn't be counted
    untouched: Shares | None = None  # the work that no recipe covers
    quantization: str | None = None  # what becomes of the weights of a quantised checkpoint


def scan(model: StrPath, *, trust_remote_code: bool = False, inputs: StrPath | None = None) -> Scan:
    """Rank the parts of `model` by their work, and find the kernels that fit. Writes nothing."""
    options = ProjectOptions(model, trust_remote_code=trust_remote_code, inputs=inputs)
    empty = start_draft(Destination(Path(), "scanned", None, "triton", options))
    facts = empty.facts
    log.info("Looking for kernels that fit %s", facts.source.name)
    offered = list(candidates(facts))
    try:
        work = count_work(facts.source)
    except Refused as refusal:
        log.warning("%s", refusal.message)
        work = {}
    large = {part.name for part in rank(facts, work, {})[0] if part.work >= LEAST_TO_DERIVE}

    findings, covered = [], defaultdict(list)
    for candidate in offered:
        finding, paths = _examine(empty, candidate)
        if not (finding.recipe or candidate.refusal) and candidate.target in large:
            finding, paths = next(_derived(empty, candidate), (finding, paths))
        if finding.recipe or _worth_explaining(facts, candidate):
            findings.append(finding)
        for path in paths:
            covered[path].append(str(finding.recipe))
    if torch.cuda.is_available():
        findings = _with_shares(facts, findings)
    findings.sort(key=lambda finding: (finding.recipe is None, -(finding.launches_saved or 0)))
    quantization = facts.stored.note or None
    if facts.stored.formats and not any(finding.recipe == LAYER for finding in findings):
        quantization = f"Only {LAYER} reads quantised weights, so these layers run their own code."
    return Scan(facts.source.name, tuple(findings), *rank(facts, work, covered), quantization)


def _examine(empty: Draft, candidate: Candidate) -> tuple[Finding, list[str]]:
    """The finding, and the modules (by path) or the function whose work its kernel takes over."""
    facts, recipe = empty.facts, candidate.recipe
    finding = Finding(candidate.target, candidate.paths)
    if candidate.refusal:
        return replace(finding, reason=candidate.refusal), []
    command = facts.command(*candidate.words)
    if recipe is None:
        return replace(finding, reason="No recipe computes it.", command=command), []
    try:
        (spec,) = empty.with_kernel([recipe], candidate.request).kernels
    except UsageError as error:
        return replace(finding, reason=error.message), []
    paths = sorted(replaced_paths(facts, spec.use))
    saved = launches_saved(facts, spec, paths)
    finding = replace(finding, recipe=recipe.name, command=command, launches_saved=saved)
    return finding, covers(facts, spec, paths) if paths else [str(spec.use.key)]


def _derived(empty: Draft, candidate: Candidate) -> Iterator[tuple[Finding, list[str]]]:
    """What `new NAME --replaces CLASS` would write, where that is faster than the stock class."""
    name = "my-op"
    request = replace(candidate.request, name=class_name(name))
    words = ("new", name, "--replaces", candidate.target)
    *derivers, _scaffold = (r for r in recipes() if r.command == "new" and r.last_resort)
    for recipe in derivers:
        finding, paths = _examine(
            empty, replace(candidate, recipe=recipe, request=request, words=words)
        )
        if finding.launches_saved:
            yield finding, paths


def _worth_explaining(facts: Facts, candidate: Candidate) -> bool:
    """Someone would try a chain only if it ends in several matrices that take one tensor."""
    if candidate.words[0] != "fuse":
        return True
    return any(
        len(call.args) + len(call.kwargs) == 1
        and sum(weight.ndim > 1 for weight in call.module.parameters()) > 1
        for call in facts.calls
        if pattern_of(call.path) == candidate.paths[-1]
    )


def _with_shares(facts: Facts, findings: list[Finding]) -> list[Finding]:
    from ..benchmark.shares import time_shares

    log.info("Timing the stock model")
    labelled = {str(index): f.paths for index, f in enumerate(findings) if f.paths}
    try:
        shares = time_shares(facts.source, labelled)
    except KernelgenError as error:
        log.warning("%s", error.message)
        return findings
    for label, (decode, prefill) in shares.items():
        findings[int(label)] = replace(
            findings[int(label)], decode_share=decode, prefill_share=prefill
        )
    return findings
