"""A norm class of the model, replaced throughout."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Callable, Optional

import torch

from kernelgen.card import Use
from kernelgen.errors import Refused
from kernelgen.plan import limits, rules
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.chain import first_parameter
from kernelgen.plan.conflicts import stateless_use
from kernelgen.plan.facts import Facts, is_torch_class
from kernelgen.plan.launches import stock_launches
from kernelgen.plan.probing import NoMatch, agreed, choose_class
from kernelgen.plan.spec import KernelSpec, Request, Rule, ops
from kernelgen.plan.stock_code import signature_of

from .match import Norm, match_norms


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    kind = "LayerNorm" if recipe.name == "layernorm" else "RMSNorm"
    cls, (norm, found) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls, kind), kind, recipe.hint
    )
    layer = request.name or f"Custom{kind}"
    context = {
        "stock": cls.__name__,
        "norm": norm,
        "input": first_parameter(cls),
        "widths": sorted({w for p in facts.paths_by_class[cls] if (w := _width(facts.modules[p]))}),
    }
    summary = f"replaces `{cls.__name__}`, in one launch."
    spec = KernelSpec(recipe, Use("", layer), recipe.name, summary, ops("norm"), context)

    # Transformers can't put a Layout in the place of one of torch's own classes.
    layout = None if request.stateless or is_torch_class(cls) else _layout(facts, cls, found)
    if layout is not None:
        # Llama's norm is so common that its package takes any class of that name.
        common = norm.cast_first and not (norm.offset or norm.centered or norm.bias)
        use = Use(facts.key_for(cls, *["RMSNorm"] * common), layer)
        with_layout = replace(spec, use=use, limits=(limits.PATCHES_STAY,))
        renames = norm.weight == "weight" and not hasattr(
            facts.modules[_first(facts, cls)], "scale"
        )
        if moves := renames and rules.for_class(facts, cls, [Rule(("weight",), "scale")]):
            yield replace(
                with_layout, rules=moves, context={**context, **layout, "weight": "scale"}
            )
        yield replace(with_layout, context={**context, **layout, "weight": norm.weight})

    names = [name for name in (norm.weight, norm.bias) if name]
    if not all(hasattr(facts.modules[p], n) for p in facts.paths_by_class[cls] for n in names):
        raise Refused(
            f"Only some of {facts.model_type}'s {cls.__name__} modules have parameters, and "
            "their arguments don't say which.",
            f"Try: {facts.command('new', 'my-op', '--replaces', cls.__name__)}",
        )
    yield replace(
        spec,
        use=stateless_use(facts, cls, layer),
        context={**context, "init": None, "weight": norm.weight},
        limits=(limits.NOT_IN_TRAINING.format(layer=layer),),
    )


def _match(facts: Facts, cls: type, kind: str) -> tuple[Norm, list[Norm]]:
    """The one variant that describes every instance, and the finding for each."""
    # A name registered on one of torch's classes is inherited by its subclasses.
    reached = isinstance if is_torch_class(cls) else lambda module, cls: type(module) is cls
    modules = [module for module in facts.modules.values() if reached(module, cls)]
    found = match_norms(modules)
    if not facts.calls_of(cls):
        raise NoMatch("it doesn't run on the twin's inputs, so nothing could prove a kernel")
    if found[0].kind != kind:
        raise NoMatch(f"it computes {found[0].kind}", "new", found[0].kind.lower())
    agreed([(n.centered, n.eps_attribute or n.eps) for n in found], "formula")
    weighted = [norm for norm in found if norm.weight] or found
    agreed([(n.offset, n.cast_first, n.weight) for n in weighted], "scaling")
    return replace(weighted[0], bias=next((n.bias for n in found if n.bias), None)), found


def _layout(facts: Facts, cls: Any, found: list[Norm]) -> Optional[dict[str, Any]]:
    """How the Layout's `__init__` gets each of its values from the stock arguments, if it can."""
    paths = facts.paths_by_class[cls]
    calls = [facts.skeleton.init_arguments.get(path) for path in paths]
    if None in calls:
        return None
    observers: dict[str, Callable[[Any], Any]] = {"width": _shape}
    if attribute := found[0].eps_attribute:
        observers["eps"] = lambda module: getattr(module, attribute)
    for role in ("weight", "bias"):
        if name := next(filter(None, (getattr(norm, role) for norm in found)), None):
            observers[f"has_{role}"] = lambda m, name=name: getattr(m, name, None) is not None  # type: ignore[misc]
    values = {
        label: _expression(cls, calls, [observe(facts.modules[path]) for path in paths], observe)
        for label, observe in observers.items()
    }
    try:
        init = signature_of(cls.__init__)
    except NoMatch:
        return None
    # A width that no argument explains would be wrong for the model's other sizes.
    if None in values.values() or not str(values["width"])[0].isalpha():
        return None
    return {"init": init, "values": values}


def _expression(
    cls: type, calls: list[Any], wanted: list[Any], observe: Callable[[Any], Any]
) -> Optional[str]:
    """An argument, or a field of one, that gives `wanted`; failing that, the constant."""
    if all(value is True for value in wanted):
        return "True"
    arguments = [_with_defaults(call) for call in calls]
    fields = [
        (name, field)
        for name, value in arguments[0].items()
        for field in (vars(value) if hasattr(value, "__dict__") else [None])
    ]
    for name, field in fields:
        given = [getattr(a[name], field, None) if field else a[name] for a in arguments]
        explains = all(w is None or (type(g) is type(w) and g == w) for g, w in zip(given, wanted))
        if explains and any(wanted) and _controls(cls, calls[0], name, field, observe):
            return f"{name}.{field}" if field else name
    return repr(wanted[0]) if len(set(wanted)) == 1 else None


def _controls(
    cls: type, call: Any, name: str, field: Optional[str], observe: Callable[[Any], Any]
) -> bool:
    """Whether changing that argument changes the module: equal values can be chance."""
    arguments = _with_defaults(call)
    old = getattr(arguments[name], field) if field else arguments[name]
    new = not old if isinstance(old, bool) else 2 * old
    if field:
        arguments[name] = copy.copy(arguments[name])
        vars(arguments[name])[field] = new
    else:
        arguments[name] = new
    changed = inspect.BoundArguments(call.signature, arguments)
    with torch.device("meta"):
        return observe(cls(*changed.args, **changed.kwargs)) in (new, None)


def _with_defaults(call: inspect.BoundArguments) -> dict[str, Any]:
    whole = call.signature.bind(*call.args, **call.kwargs)
    whole.apply_defaults()
    return dict(whole.arguments)


def _width(module: torch.nn.Module) -> Optional[int]:
    return next((parameter.shape[-1] for parameter in module.parameters()), None)


def _shape(module: torch.nn.Module) -> Any:
    """As an argument gives it: a width, or a tuple of heads and width."""
    shapes = (tuple(parameter.shape) for parameter in module.parameters())
    return next((shape if len(shape) > 1 else shape[0] for shape in shapes), None)


def _first(facts: Facts, cls: type) -> str:
    return facts.paths_by_class[cls][0]


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    return stock_launches(facts, paths) - len(paths)
