"""The classes that no recipe took, and that `optimize` derives kernels for."""

from collections.abc import Iterator
from contextlib import suppress

from ..core.errors import UsageError
from ..plan.conflicts import replaced_paths
from ..plan.facts import Facts, is_torch_class, pattern_of
from ..plan.spec import Request
from ..recipes.catalog import covers, launches_saved, plan, recipes
from ..scaffold.draft import Draft
from .candidates import Candidate


def left_to_derive(draft: Draft) -> Iterator[Candidate]:
    """Small, repeated modules whose kernel saves a launch. A child comes before its parent."""
    facts = draft.facts
    recipe = next(recipe for recipe in recipes() if recipe.name == "derived")
    taken = {
        path
        for spec in draft.kernels
        for path in covers(facts, spec, sorted(replaced_paths(facts, spec.use)))
    }
    derived: set[str] = set()
    for cls in sorted(facts.paths_by_class, key=lambda cls: _depth(facts, cls)):
        paths = facts.paths_by_class[cls]
        if not _is_small_and_repeated(facts, cls) or _overlaps(facts, paths, taken, derived):
            continue
        request = Request(name=f"Derived{cls.__name__}", replaces=cls.__name__)
        with suppress(UsageError):
            if launches_saved(facts, next(plan(recipe, facts, request)), paths) > 0:
                derived.update(paths)
                patterns = tuple(dict.fromkeys(map(pattern_of, paths)))
                yield Candidate(cls.__name__, patterns, recipe, request, ())


def _depth(facts: Facts, cls: type) -> int:
    """0 for a module with no children, and 1 if those have none."""
    inside = facts.modules[facts.paths_by_class[cls][0]].named_modules()
    return max(name.count(".") + bool(name) for name, _ in inside)


def _is_small_and_repeated(facts: Facts, cls: type) -> bool:
    """A module that takes keyword arguments, such as a cache, changes with Transformers."""
    calls = facts.calls_of(cls)
    return (
        bool(calls)
        and not is_torch_class(cls)
        and len(facts.paths_by_class[cls]) > 1
        and _depth(facts, cls) <= 1
        and not (_depth(facts, cls) and calls[0].kwargs)
    )


def _overlaps(facts: Facts, paths: list[str], taken: set[str], derived: set[str]) -> bool:
    """Whether the new kernel would never run, or would stop another from ever running."""
    parents = {path: path.rpartition(".")[0] for path in facts.modules}
    is_learnt = bool(list(facts.modules[paths[0]].parameters()))
    # A kernel does the maths of a plain activation inside it, and calls a child that has weights.
    if all(path in taken or (parents[path] in taken and not is_learnt) for path in paths):
        return True
    children = {type(facts.modules[p]) for p in taken | derived if parents.get(p) in paths}
    return any(
        not is_torch_class(child)
        or all(parents[path] in {*paths, *derived} for path in facts.paths_by_class[child])
        for child in children
    )
