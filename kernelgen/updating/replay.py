"""The project that today's kernelgen would write from the same requests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial

from ..core.card import Use, read_uses
from ..core.errors import Refused, UsageError, suggest
from ..core.files import Files, decoded
from ..core.project import MANIFEST, KernelEntry
from ..plan.conflicts import with_use
from ..plan.facts import Facts
from ..plan.spec import KernelSpec, Recipe
from ..recipes.catalog import plan, recipes
from ..render import Settings, add_kernel, render_layers, render_tree
from ..render.kernel import project_path
from .likeness import best, classes_of, likeness
from .requests import restore


@dataclass(frozen=True)
class Replayed:
    files: Files
    starters: frozenset[str]  # an own op's kernels and reference, which its owner is to rewrite


def replay(
    kernels: Sequence[KernelEntry],
    settings: Settings,
    template: Files,
    facts: Facts,
    like: Files,
    yours: Files,
) -> Replayed:
    """Where a recipe has several proposals, the one most like the files in `like` is taken.

    That keeps a kernel's parameters and its key in the mapping, which its users rely on.
    """
    files = {**render_tree(settings), **template}
    del files[MANIFEST]
    uses: tuple[Use, ...] = ()
    own: set[str] = set()
    by_name = {recipe.name: recipe for recipe in recipes()}
    for entry in kernels:
        recipe = by_name.get(entry.recipe)
        if recipe is None and get_close_matches(entry.recipe, by_name, cutoff=0.8):
            problem = f"{MANIFEST}: there is no recipe {entry.recipe!r}."
            raise UsageError(problem, suggest(entry.recipe, by_name))
        if recipe is None or _needs_a_request(recipe, entry):
            continue  # its owner wrote this kernel and its entry
        spec = best((_score(s, settings, like), s) for s in _proposals(recipe, entry, facts))
        assert spec is not None
        its_own = {project_path(name, settings.package) for name in spec.own_files}
        if any(_text(yours, name) != _text(like, name) for name in its_own):
            spec = _without_new_notes(spec, _text(like, "CARD.md"))
        uses = with_use(facts, uses, spec.use)
        files |= add_kernel(files, spec, uses, settings, facts)
        own |= its_own
    return Replayed(files, frozenset(name for name in own if not name.endswith("/__init__.py")))


def _text(files: Files, name: str) -> str:
    return decoded(files.get(name, b""), name)


def _without_new_notes(spec: KernelSpec, card: str) -> KernelSpec:
    """A note on a draft, such as that it is slower than stock, may not fit an edited kernel."""
    new = [note for note in spec.notes if note not in " ".join(card.split())]
    return replace(spec, limits=tuple(limit for limit in spec.limits if limit not in new))


def _needs_a_request(recipe: Recipe, entry: KernelEntry) -> bool:
    if recipe.command == "fuse":
        return "chain" not in entry.request
    return bool(recipe.last_resort) and not (
        "name" in entry.request and {"replaces", "from"} & entry.request.keys()
    )


def _proposals(recipe: Recipe, entry: KernelEntry, facts: Facts) -> Iterator[KernelSpec]:
    proposed = False
    try:
        request = restore(entry.request, facts)
        request = request if request.original else replace(request, name=entry.layer)
        for spec in plan(recipe, facts, request):
            proposed = True
            yield spec
    except UsageError as error:
        if not proposed:
            raise Refused(
                f"Can't write {entry.layer} again, so nothing was updated. {error.message}",
                error.fix,
            ) from error


def _score(spec: KernelSpec, settings: Settings, like: Files) -> float:
    read = partial(_text, like)
    ours = classes_of(spec.layer, render_layers(spec, settings.module))
    theirs = classes_of(spec.layer, read(f"{settings.package}/layers.py"))
    for name, text in spec.own_files.items():
        if name.endswith(".py") and "_cuda" not in name:
            ours, theirs = ours + text, theirs + read(f"{settings.package}/{name}")
    return likeness(ours, theirs) - (spec.use not in read_uses(read("CARD.md")))
