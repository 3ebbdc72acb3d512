"""Any class of the model: kernels that are derived from its forward, or a scaffold for your own."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core.card import Use
from ...core.errors import Refused, UsageError
from ...deriving.layer import LayerCode, Stock, derive_layer, op_name
from ...plan import limits, rules
from ...plan import stock_code as code
from ...plan.conflicts import stateless_use
from ...plan.facts import Facts, is_torch_class
from ...plan.names import package_name
from ...plan.probing import NoMatch
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock import stock_as_code
from .moves import rules_for, use_new_names
from .original import plan_original
from .own_code import copy_of
from .scaffolds import scaffolds

_COPIED = (
    "The package holds a copy of `{stock}` from the model's own code. If that class changes, "
    "generate the kernel again."
)


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.original:
        yield from plan_original(recipe, request)
        return
    assert request.name and request.replaces
    cls: Any = facts.find_class(request.replaces)
    request = replace(request, stateless=request.stateless or is_torch_class(cls))
    moves_weights = bool(request.renames or request.merges)
    if request.stateless and moves_weights:
        raise UsageError(
            f"A kernel for {cls.__name__} has no Layout here, so its parameters can't move.",
            "Leave out --rename and --merge, or --stateless.",
        )
    rules_for(facts.modules[facts.paths_by_class[cls][0]], request)  # for its errors
    derives = recipe.name == "derived"
    try:
        if request.stateless:  # the snippet would have to import the class
            code.require_importable(cls)
        stock = Stock.of(cls, facts.calls_of(cls))
        op = op_name(str(request.name), stock.forward)
        # The stock forward can't run once the layers that it calls are merged.
        start = derive_layer if derives else scaffolds
        for layer in start(stock, op, not request.merges):
            yield _spec(recipe, facts, request, cls, layer)
            # Transformers can't patch a class that the model looks up in a table, such as an
            # activation. A stateless kernel still works there.
            if code.is_importable(cls) and not (request.stateless or moves_weights):
                yield _spec(recipe, facts, replace(request, stateless=True), cls, layer)
    except NoMatch as reason:
        verb = "derive" if derives else "write"
        raise Refused(
            f"Can't {verb} a kernel for {cls.__name__}: {reason.args[0]}.", "Replace another class."
        ) from None


def _spec(recipe: Recipe, facts: Facts, request: Request, cls: Any, found: LayerCode) -> KernelSpec:
    layer, stock = str(request.name), facts.modules[facts.paths_by_class[cls][0]]
    layer = f"Custom{layer}" if layer == cls.__name__ else layer  # layers.py holds both classes
    forward = copy.deepcopy(found.forward)
    use_new_names(forward, request)
    init = None if request.stateless else _init_of(cls)
    local = rules_for(stock, request)
    untrained = [] if init else [limits.NOT_IN_TRAINING.format(layer=layer)]
    stated = [*untrained]
    copied = None if code.is_importable(cls) else copy_of(cls)
    stated += [_COPIED.format(stock=cls.__name__)] * bool(copied)
    stated += [limits.NEW_NAMES] * bool(local)
    stated += [limits.merged_names(parts, name) for name, parts in request.merges.items()]
    carried = code.carry(cls, forward, provided=found.provided)
    # Torch's own forwards keep their meaning, while their text differs between its releases.
    holds_a_copy = found.copies_forward or recipe.name == "derived"
    is_watched = holds_a_copy and not (copied or is_torch_class(cls))
    return KernelSpec(
        recipe,
        Use(facts.key_for(cls), layer) if init else stateless_use(facts, cls, layer),
        name=package_name(layer),
        summary=f"replaces `{cls.__name__}`.",
        context={
            "stock": cls.__name__,
            "code": found,
            "derived": recipe.name == "derived",
            "forward": carried,
            "description": stock_as_code(copied=carried.fingerprint * is_watched),
            "copied": copied,
            "init": init,
            "renames": request.renames,
            "merges": [
                (name, parts, getattr(stock, parts[0]).bias is not None)
                for name, parts in request.merges.items()
            ],
        },
        rules=rules.require_for_class(facts, cls, local),
        limits=(*stated, *found.limits),
        notes=(*(f"{layer}: {note}" for note in found.stayed), *found.limits, *untrained),
        own_files=found.files,
    )


def _init_of(cls: Any) -> code.InitSignature:
    try:
        return code.signature_of(cls.__init__)
    except NoMatch:  # a default that a package can't spell, so it is left to the stock class
        return code.InitSignature("*args: Any, **kwargs: Any", "*args, **kwargs")


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    return spec.context["code"].launches_saved * len(paths)
