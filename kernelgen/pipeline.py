"""`optimize`: from a model's name to one checked package of all the kernels that pay."""

import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .benchmark import Results, bench
from .card import find_snippet
from .checks import Report, check
from .errors import KernelgenError, Refused, UsageError
from .project import StrPath, open_project, read_text
from .scaffold.destination import Options, find_destination
from .scaffold.draft import Draft, start_draft
from .survey import Candidate, candidates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Optimized:
    root: Path
    layers: tuple[str, ...]
    dropped: Mapping[str, str]  # layers that were no faster, with the figures
    snippet: str
    report: Report
    speed: Results | None  # None without a GPU, or when the check failed

    @property
    def ok(self) -> bool:
        return self.report.ok and (self.speed is None or self.speed.ok)


def optimize(
    model: StrPath, *, out: StrPath | None = None, trust_remote_code: bool = False
) -> Optimized:
    """Write, build and check one project with every kernel that fits `model`.

    With a GPU it is timed too, and kernels that are no faster than stock are left out.
    """
    options = Options(model, trust_remote_code=trust_remote_code)
    name = _project_name(str(model))
    destination = find_destination(out or name, name, options)
    if destination.project:
        raise UsageError(
            f"There is a project at {destination.root} already.", "Choose another with --out."
        )
    empty = start_draft(destination)
    log.info("Looking for kernels that fit %s", empty.facts.source.name)
    draft, chosen = _fill(empty, list(candidates(empty.facts)))

    has_gpu = torch.cuda.is_available()
    dropped = _not_paying(draft, trust_remote_code) if has_gpu else {}
    if dropped:
        draft, _ = _fill(empty, [c for layer, c in chosen.items() if layer not in dropped])
    written = draft.write()
    report = check(written.root, trust_remote_code=trust_remote_code)
    speed = None
    if has_gpu and report.ok:
        speed = bench(written.root, peers=["eager"], trust_remote_code=trust_remote_code)
    snippet = find_snippet(read_text(open_project(written.root).card))
    return Optimized(written.root, written.layers, dropped, str(snippet), report, speed)


def _fill(empty: Draft, offered: Sequence[Candidate]) -> tuple[Draft, dict[str, Candidate]]:
    """Takes each candidate that proves right beside those before it."""
    draft, chosen = empty, {}
    for candidate in offered:
        recipe = candidate.recipe
        taken = {kernel.recipe.name for kernel in draft.kernels}
        if recipe is None or candidate.refusal or recipe.instead_of in taken:
            continue
        try:
            draft = draft.with_kernel([recipe], candidate.request)
        except UsageError as error:
            log.debug("%s", error.message)
        else:
            chosen[draft.kernels[-1].layer] = candidate
    if not chosen:
        name = empty.facts.source.name
        raise Refused(
            f"No recipe gives {name} a kernel that is both right and faster.",
            f"See why: {empty.facts.scan_command}",
        )
    return draft, chosen


def _not_paying(draft: Draft, trust_remote_code: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        elsewhere = replace(draft.destination, root=Path(scratch))
        replace(draft, destination=elsewhere).write()
        try:
            timed = bench(
                scratch, only=["layers"], peers=["eager"], trust_remote_code=trust_remote_code
            )
        except KernelgenError as error:
            log.warning("Keeping every kernel, as they couldn't be timed: %s", error.message)
            return {}
    return {verdict.layer: verdict.reason for verdict in timed.verdicts if verdict.pays is False}


def _project_name(model: str) -> str:
    """`qwen3-0-6b-kernels`, from an id, a URL or a path."""
    path = re.sub(r"(/(tree|blob)/main)?([/\\]config\.json)?[/\\]*$", "", model.strip())
    words = re.findall(r"[a-z0-9]+", re.split(r"[/\\]", path)[-1].lower().removesuffix(".json"))
    if not words or not words[0][0].isalpha():
        words.insert(0, "model")
    return "-".join([*words, "kernels"])
