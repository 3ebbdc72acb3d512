"""A gated MLP class of the model, replaced throughout."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernelgen.card import Use
from kernelgen.plan import limits, rules
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.chain import first_parameter
from kernelgen.plan.conflicts import stateless_use
from kernelgen.plan.facts import Facts
from kernelgen.plan.launches import stock_launches
from kernelgen.plan.probing import NoMatch, choose_class
from kernelgen.plan.spec import KernelSpec, Request, ops
from kernelgen.plan.stock_code import Signature, require_importable, signature_of

from .match import MERGED, Mlp, match_mlps, widths


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    cls, (mlp, init) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls), "gated MLP", recipe.hint
    )
    layer = request.name or "GatedMLP"
    stock = facts.modules[facts.paths_by_class[cls][0]]
    context = {
        "stock": cls.__name__,
        "home": cls.__module__,
        "mlp": mlp,
        "first": mlp.first,
        "input": first_parameter(cls),
        "widths": widths(stock, mlp),
        "init": init,
    }
    summary = f"replaces `{cls.__name__}`, with the activation and the product in one launch."
    use = Use(facts.key_for(cls), layer)
    spec = KernelSpec(recipe, use, recipe.name, summary, ops("mlp"), context)
    if request.stateless:
        yield replace(
            spec,
            use=stateless_use(facts, cls, layer),
            context={**context, "init": None},
            limits=(limits.NOT_IN_TRAINING.format(layer=layer),),
        )
        return
    local = mlp.merge_rules(stock, request.keep_projections or facts.quantised)
    if merges := local and rules.for_class(facts, cls, local):
        yield replace(
            spec,
            rules=merges,
            context={**context, "first": (MERGED,)},
            limits=(
                limits.PATCHES_STAY,
                limits.NO_QUANTISED_SAVE,
                limits.merged_names(mlp.first, MERGED),
            ),
        )
    yield replace(spec, limits=(limits.PATCHES_STAY,))


def _match(facts: Facts, cls: Any) -> tuple[Mlp, Signature]:
    mlp = match_mlps(facts, cls)
    if not mlp.gated:
        raise NoMatch("it has no gate, though it may still fuse with the norm before it")
    if mlp.residual or not all(map(str.isidentifier, (*mlp.first, *mlp.later))):
        raise NoMatch("it adds a residual or nests its layers, which only the fusion takes")
    require_importable(cls)
    return mlp, signature_of(cls.__init__)


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    ours = 2 if len(spec.context["first"]) == 1 else 4
    return stock_launches(facts, paths) - ours * len(paths)
