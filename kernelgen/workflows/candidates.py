"""The classes and chains of a model that a recipe may fit, for `scan` and `optimize` to try."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from ..core.card import Use
from ..core.errors import UsageError
from ..model.hub_defaults import lost_if_replaced
from ..plan.chain import feeding_pairs, find_chain
from ..plan.facts import Facts, is_torch_class, pattern_of
from ..plan.spec import Recipe, Request
from ..recipes.catalog import plan, recipes
from ..recipes.decoder.mixer import why_called

LAYER = "decoder-layer"


@dataclass(frozen=True)
class Candidate:
    """A class or chain in the model, the recipe to try on it, and the matching command."""

    target: str
    paths: tuple[str, ...]
    recipe: Recipe | None
    request: Request
    words: tuple[str, ...]
    refusal: str | None = None


def candidates(facts: Facts) -> Iterator[Candidate]:
    """Chains come before classes, because a fusion saves more than kernels for its parts."""
    named = [recipe for recipe in recipes() if not recipe.last_resort]
    for parent, *names in feeding_pairs(facts):
        paths = tuple(f"{parent}.{name}" for name in names)
        first = next((m for p, m in facts.modules.items() if pattern_of(p) == paths[0]), None)
        for recipe in named:
            if recipe.command == "fuse" and recipe.hint in type(first).__name__.lower():
                yield _chain_candidate(facts, recipe, parent, names)

    for_classes = [recipe for recipe in named if recipe.command == "new" and recipe.hint]
    # A layer's kernel takes in that of any experts which the layer holds itself.
    for_classes.sort(key=lambda recipe: (recipe.folder == "experts", recipe.name == LAYER))
    offered: set[Use] = set()
    for cls, found in facts.paths_by_class.items():
        if not facts.calls_of(cls) or issubclass(cls, PreTrainedModel):
            continue
        paths = tuple(dict.fromkeys(map(pattern_of, found)))
        request = Request(replaces=cls.__name__)
        fitting, use = _recipe_for(facts, request, for_classes)
        if use in offered:  # one kernel can serve several classes, such as a block and its router
            continue
        offered.update([use] if use else [])
        if fitting or not is_torch_class(cls):
            words = ("new", fitting.name if fitting else "my-op", "--replaces", cls.__name__)
            refusal = lost_if_replaced(facts.modules[found[0]])
            if refusal and (reason := why_called(facts, cls)):
                refusal = f"{LAYER} calls this mixer as it is, since {reason}. {refusal}"
            yield Candidate(cls.__name__, paths, fitting, request, words, refusal)

    for recipe in named:
        if not recipe.hint:  # such a recipe replaces a function, and finds it itself
            yield Candidate(recipe.name, (), recipe, Request(), ("new", recipe.name))


def _chain_candidate(facts: Facts, recipe: Recipe, parent: str, names: list[str]) -> Candidate:
    paths = tuple(f"{parent}.{name}" for name in names)
    candidate = Candidate(" + ".join(names), paths, recipe, Request(), ("fuse", *paths))
    try:
        return replace(candidate, request=Request(chain=find_chain(facts, parent, names)))
    except UsageError as error:
        return replace(candidate, refusal=error.message)


def _recipe_for(
    facts: Facts, request: Request, named: list[Recipe]
) -> tuple[Recipe | None, Use | None]:
    """The recipe that fits the class and its entry, or else the recipe that the name suggests."""
    for recipe in named:
        with suppress(UsageError):
            return recipe, next(plan(recipe, facts, request)).use
    return next((r for r in named if r.hint in str(request.replaces).lower()), None), None
