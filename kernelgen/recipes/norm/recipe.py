"""Replaces every instance of one of the model's norm classes."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...core.card import Use
from ...core.errors import Refused
from ...plan import limits, rules
from ...plan.assumptions import arguments_relied_on, relied_on
from ...plan.chain import first_parameter
from ...plan.conflicts import stateless_use
from ...plan.facts import Facts, is_torch_class
from ...plan.launches import stock_launches
from ...plan.probing import NoMatch, agreed, choose_class
from ...plan.spec import KernelSpec, Recipe, Request, Rule
from ...plan.stock import stock_as_code
from ...plan.stock_code import is_importable, signature_of
from .match import Norm, match_norms


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    kind = "LayerNorm" if recipe.name == "layernorm" else "RMSNorm"
    cls, (norm, found) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls, kind), kind, recipe.hint
    )
    layer = request.name or f"Custom{kind}"
    names = [name for name in (norm.weight, norm.bias) if name]
    instances = [facts.modules[path] for path in facts.paths_by_class[cls]]
    optional = [name for name in names if not all(hasattr(each, name) for each in instances)]
    context = {
        "optional": optional,
        "stock": cls.__name__,
        "stock_import": None,
        "norm": norm,
        "description": stock_as_code(relied_on(facts, cls, handled=norm.handled)),
        "input": first_parameter(cls),
        "widths": sorted({width for each in instances if (width := _width(each))}),
    }
    summary = f"replaces `{cls.__name__}`, in one launch."
    spec = KernelSpec(recipe, Use("", layer), recipe.name, summary, context)

    # Transformers can't put a Layout in the place of one of torch's own classes.
    stateless = request.stateless or is_torch_class(cls)
    # `Trainer` spares an `nn.LayerNorm` from weight decay by its class, which a Layout would lose.
    stateless |= request.stock_names and issubclass(cls, torch.nn.LayerNorm)
    layout = None if stateless else _layout(facts, cls, found)
    if layout is not None:
        # Llama's variant is so common that its package uses the generic key, `RMSNorm`.
        common = norm.cast_first and not (norm.offset or norm.centered or norm.bias)
        use = Use(facts.key_for(cls, *["RMSNorm"] * common), layer)
        with_layout = replace(spec, use=use)
        if request.stock_names and is_importable(cls):
            # Transformers goes by a module's class to fill a weight that the checkpoint lacks.
            base = f"from {cls.__module__} import {cls.__name__}"
            yield replace(
                with_layout,
                use=Use(facts.key_for(cls), layer),
                context={**context, **layout, "weight": norm.weight, "stock_import": base},
            )
        has_scale = hasattr(facts.modules[_first(facts, cls)], "scale")
        renames = norm.weight == "weight" and not (has_scale or request.stock_names)
        if moves := renames and rules.for_class(facts, cls, [Rule(("weight",), "scale")]):
            yield replace(
                with_layout,
                rules=moves,
                context={**context, **layout, "weight": "scale"},
                limits=(limits.NEW_NAMES,),
            )
        yield replace(with_layout, context={**context, **layout, "weight": norm.weight})

    if optional:
        raise Refused(
            f"Only some of {facts.model_type}'s {cls.__name__} modules have parameters, and "
            "their arguments don't say which.",
            f"Try: {facts.command('new', 'my-op', '--replaces', cls.__name__)}",
        )
    yield replace(
        spec,
        use=stateless_use(facts, cls, layer),
        context={**context, "init": None, "weight": norm.weight},
        limits=limits.stateless(layer),
    )


def _match(facts: Facts, cls: type, kind: str) -> tuple[Norm, list[Norm]]:
    """The variant that describes every instance, and what each instance computes."""
    # A name registered on one of torch's classes is inherited by its subclasses.
    reached = isinstance if is_torch_class(cls) else lambda module, cls: type(module) is cls
    modules = [module for module in facts.modules.values() if reached(module, cls)]
    found = match_norms(modules)
    if not facts.calls_of(cls):
        raise NoMatch("the twin never calls it, so a kernel couldn't be tested")
    if found[0].kind != kind:
        raise NoMatch(f"it computes {found[0].kind}", "new", found[0].kind.lower())
    agreed([(n.centered, n.eps_attribute or n.eps) for n in found], "formula")
    weighted = [norm for norm in found if norm.weight] or found
    agreed([(n.offset, n.cast_first, n.weight, n.gives) for n in weighted], "scaling")
    return replace(weighted[0], bias=next((n.bias for n in found if n.bias), None)), found


def _layout(facts: Facts, cls: Any, found: list[Norm]) -> dict[str, Any] | None:
    """Code for the Layout's width, eps and so on, from the stock arguments. None if not found."""
    paths = facts.paths_by_class[cls]
    if not facts.skeleton.init_arguments.keys() >= set(paths):
        return None
    calls = [facts.skeleton.init_arguments[path] for path in paths]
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
    assumed = arguments_relied_on(
        cls, [_with_defaults(call) for call in calls], [*map(str, values.values())]
    )
    return {"init": init, "values": values, "assumed": assumed}


def _expression(
    cls: type, calls: list[Any], wanted: list[Any], observe: Callable[[Any], Any]
) -> str | None:
    """The argument, or field of one, whose values are `wanted`. Otherwise a literal, or None."""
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
        explains = all(
            w is None or (type(g) is type(w) and g == w) for g, w in zip(given, wanted, strict=True)
        )
        if explains and any(wanted) and _controls(cls, calls[0], name, field, observe):
            return f"{name}.{field}" if field else name
    return repr(wanted[0]) if len(set(wanted)) == 1 else None


def _controls(
    cls: type, call: Any, name: str, field: str | None, observe: Callable[[Any], Any]
) -> bool:
    """Whether changing that argument changes the module. Equal values could be a coincidence."""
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


def _width(module: torch.nn.Module) -> int | None:
    return next((parameter.shape[-1] for parameter in module.parameters()), None)


def _shape(module: torch.nn.Module) -> Any:
    """The weight's shape as an `__init__` argument gives it: a width, or (heads, width)."""
    shapes = (tuple(parameter.shape) for parameter in module.parameters())
    return next((shape if len(shape) > 1 else shape[0] for shape in shapes), None)


def _first(facts: Facts, cls: type) -> str:
    return facts.paths_by_class[cls][0]


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    return stock_launches(facts, paths) - len(paths)
