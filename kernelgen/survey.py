"""`scan`: what can be replaced in a model, proven on its twin, and why the rest can't."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedModel

from .errors import KernelgenError, UsageError
from .plan.catalog import Recipe, recipes
from .plan.chain import feeding_pairs, find_chain
from .plan.conflicts import replaced_paths
from .plan.facts import Facts, is_torch_class, pattern_of
from .plan.spec import KernelSpec, Request
from .project import StrPath
from .scaffold.destination import Destination, Options
from .scaffold.draft import Draft, start_draft

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    target: str  # a class, a chain of siblings, or a registered function
    paths: tuple[str, ...]  # patterns
    recipe: str | None = None
    command: str | None = None  # with no recipe, the one that starts a kernel of your own
    reason: str | None = None  # why no recipe applies
    launches_saved: int | None = None  # in the whole model, for each token decoded
    decode_share: float | None = None  # of the stock model's time, with a GPU
    prefill_share: float | None = None


@dataclass(frozen=True)
class Scan:
    model: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Candidate:
    """Something in the model, the recipe that it might fit, and the command for that."""

    target: str
    paths: tuple[str, ...]
    recipe: Recipe | None
    request: Request
    words: tuple[str, ...]
    refusal: str | None = None


def scan(model: StrPath, *, trust_remote_code: bool = False) -> Scan:
    """List the modules and chains of `model` that kernels can replace. Writes nothing."""
    options = Options(model, trust_remote_code=trust_remote_code)
    empty = start_draft(Destination(Path(), "scanned", None, "triton", options))
    findings = [_examine(empty, candidate) for candidate in candidates(empty.facts)]
    if torch.cuda.is_available():
        findings = _with_shares(empty.facts, findings)
    findings.sort(key=lambda finding: (finding.recipe is None, -(finding.launches_saved or 0)))
    return Scan(empty.facts.source.name, tuple(findings))


def candidates(facts: Facts) -> Iterator[Candidate]:
    """Chains first, which gain more than their members would alone; then classes."""
    named = [recipe for recipe in recipes() if not recipe.last_resort]
    for parent, *names in feeding_pairs(facts):
        paths = tuple(f"{parent}.{name}" for name in names)
        first = next((m for p, m in facts.modules.items() if pattern_of(p) == paths[0]), None)
        for recipe in named:
            if recipe.command == "fuse" and recipe.hint in type(first).__name__.lower():
                yield _chain_candidate(facts, recipe, parent, names)

    for cls, found in facts.paths_by_class.items():
        if not facts.calls_of(cls) or issubclass(cls, PreTrainedModel):
            continue
        paths = tuple(dict.fromkeys(map(pattern_of, found)))
        request = Request(replaces=cls.__name__)
        fitting = _recipe_for(facts, request, [r for r in named if r.command == "new" and r.hint])
        if fitting or not is_torch_class(cls):
            words = ("new", fitting.name if fitting else "my-op", "--replaces", cls.__name__)
            yield Candidate(cls.__name__, paths, fitting, request, words)

    for recipe in named:
        if not recipe.hint:  # it finds its own target
            yield Candidate(recipe.name, (), recipe, Request(), ("new", recipe.name))


def _chain_candidate(facts: Facts, recipe: Recipe, parent: str, names: list[str]) -> Candidate:
    paths = tuple(f"{parent}.{name}" for name in names)
    candidate = Candidate(" + ".join(names), paths, recipe, Request(), ("fuse", *paths))
    try:
        return replace(candidate, request=Request(chain=find_chain(facts, parent, names)))
    except UsageError as error:
        return replace(candidate, refusal=error.message)


def _recipe_for(facts: Facts, request: Request, named: list[Recipe]) -> Recipe | None:
    """The recipe that the class behaves as; or else the one that its name suggests."""
    for recipe in named:
        try:
            next(recipe.plan(facts, request))
        except UsageError:
            continue
        return recipe
    return next((r for r in named if r.hint in str(request.replaces).lower()), None)


def _examine(empty: Draft, candidate: Candidate) -> Finding:
    facts, recipe = empty.facts, candidate.recipe
    finding = Finding(candidate.target, candidate.paths)
    if candidate.refusal:
        return replace(finding, reason=candidate.refusal)
    command = facts.command(*candidate.words)
    if recipe is None:
        return replace(finding, reason="No recipe computes it.", command=command)
    try:
        (spec,) = empty.with_kernel([recipe], candidate.request).kernels
    except UsageError as error:
        return replace(finding, reason=error.message)
    saved = _launches_saved(facts, spec)
    return replace(finding, recipe=recipe.name, command=command, launches_saved=saved)


def _launches_saved(facts: Facts, spec: KernelSpec) -> int:
    return spec.recipe.launches_saved(facts, spec, sorted(replaced_paths(facts, spec.use)))


def _with_shares(facts: Facts, findings: list[Finding]) -> list[Finding]:
    from .benchmark.shares import time_shares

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
