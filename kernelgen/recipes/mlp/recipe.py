"""Replaces every instance of one of the model's gated MLP classes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core.card import Use
from ...plan import limits, rules
from ...plan.assumptions import relied_on
from ...plan.chain import first_parameter
from ...plan.conflicts import stateless_use
from ...plan.facts import Facts
from ...plan.launches import stock_launches
from ...plan.probing import NoMatch, choose_class
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock import skips_as_built, skips_as_planned, stock_as_code
from ...plan.stock_code import InitSignature, require_importable, signature_of
from .match import MERGED, Mlp, match_mlps, widths


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    cls, (mlp, init) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls), "gated MLP", recipe.hint
    )
    layer = request.name or "GatedMLP"
    stock = facts.modules[facts.paths_by_class[cls][0]]
    assumed, skipped = relied_on(facts, cls, handled=mlp.handled), mlp.skipped(stock)
    context = {
        "stock": cls.__name__,
        "home": cls.__module__,
        "mlp": mlp,
        "first": mlp.first,
        "input": first_parameter(cls),
        "widths": widths(stock, mlp),
        "init": init,
        "assumed": assumed,
        "description": stock_as_code(assumed, skips_as_built(skipped)),
    }
    summary = f"replaces `{cls.__name__}`, with the activation and the product in one launch."
    use = Use(facts.key_for(cls), layer)
    spec = KernelSpec(recipe, use, recipe.name, summary, context)
    if request.stateless:
        planned = stock_as_code(assumed, skips_as_planned(stock, skipped))
        yield replace(
            spec,
            use=stateless_use(facts, cls, layer),
            context={**context, "init": None, "description": planned},
            limits=limits.stateless(layer),
        )
        return
    local = mlp.merge_rules(stock, request.keep_projections or facts.quantised)
    if merges := local and rules.for_class(facts, cls, local):
        yield replace(
            spec,
            rules=merges,
            context={**context, "first": (MERGED,)},
            limits=(
                limits.NEW_NAMES,
                limits.NO_QUANTISED_SAVE,
                limits.merged_names(mlp.first, MERGED),
            ),
        )
    yield replace(spec, limits=())


def _match(facts: Facts, cls: Any) -> tuple[Mlp, InitSignature]:
    mlp = match_mlps(facts, cls)
    if not mlp.gated:
        raise NoMatch("it has no gate, though it may still fuse with the norm before it")
    if mlp.residual or not all(map(str.isidentifier, (*mlp.first, *mlp.later))):
        raise NoMatch(
            "it adds a residual or nests its layers, which only `kernelgen fuse` supports"
        )
    require_importable(cls)
    return mlp, signature_of(cls.__init__)


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    ours = 2 if len(spec.context["first"]) == 1 else 4
    return stock_launches(facts, paths) - ours * len(paths)
