"""Every entry of the mapping takes effect, where its key says, and a fusion is a true chain."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ...compare.sites import Site
from ...model import Call, watch
from ...model.nested import tensors_in
from ..harness.subject import Subject
from ..harness.verdict import fail_on


def run(subject: Subject) -> str:
    models = subject.models
    sites = models.sites(models.loaded[0])
    counts = Counter(site.use for site in sites)
    fail_on(
        [f"{use.layer} replaces nothing." for use in subject.layers if not counts[use]],
        "its key matches no module of this model, or another entry has taken them all.",
    )
    calls = {call.path: call for call in reversed(watch(models.twin))}
    for site in sites:
        if not isinstance(site.use.key, str):
            fail_on(list(_misnamed(site, calls)), "Transformers ignores these parts of a key.")
            fail_on(list(_broken_links(site, calls)), "these modules are siblings, but no chain.")
    return " ".join(f"{use.layer} replaces {n} of the twin's modules." for use, n in counts.items())


def _misnamed(site: Site, calls: dict[str, Call]) -> Iterator[str]:
    for (name, pattern), path in zip(site.use.key, site.stock_paths, strict=True):
        if not re.fullmatch(pattern.replace("*", r"\w+"), path):
            yield f"The key says {pattern}, and {path} is fused too."
        found = type(calls[path].module) if path in calls else None
        known = [found.__name__, getattr(found, "kernel_layer_name", "")] if found else [name]
        if not any(name.casefold() in text.casefold() for text in known):
            yield f"The key calls {pattern} a {name}, and it is a {known[0]}."


def _broken_links(site: Site, calls: dict[str, Call]) -> Iterator[str]:
    running_order = [path for path in reversed(calls) if path in site.stock_paths]
    for first, second in pairwise(running_order):
        made = tensors_in(calls[first].output)[:1]
        taken = tensors_in((calls[second].args, calls[second].kwargs))[:1]
        if made and taken and not made[0].flatten().equal(taken[0].flatten()):
            yield f"The input of {second} isn't the output of {first}."
