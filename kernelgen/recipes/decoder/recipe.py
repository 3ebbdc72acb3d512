"""A whole layer: the stock forward, with its norms and residual sums joined to its matmuls."""

import ast
import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...core.card import Use
from ...core.errors import UsageError
from ...plan.compiling import compile_flag
from ...plan.facts import Facts, is_torch_class
from ...plan.formats import described
from ...plan.graphing import generates, why_eager
from ...plan.launches import stock_launches
from ...plan.own_code import is_models_own, key_for
from ...plan.probing import NoMatch, choose_class
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock_code import names_read
from ...templates.package._support.own_code import lasting_name
from .. import catalog
from ..experts import recipe as experts
from .attention import launches_saved as saved_in_attention
from .match import Layer, Part, match_layer
from .mixer import launches_saved as saved_in_mixers

_NAMES = {
    "norm": "norms",
    "attention": "attention",
    "mixer": "mixer",
    "convolution": "short convolution",
    "mlp": "MLP",
}


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.stateless:
        raise UsageError(f"The {recipe.name} recipe needs a Layout.", "Leave out --stateless.")
    cls, layer = choose_class(
        facts, request.replaces, lambda cls: match_layer(facts, cls), "layer", recipe.hint
    )
    layers = _with_fewer_parts(facts, cls, layer)
    for spec in (_spec(recipe, facts, request, cls, found) for found in layers):
        yield from _with_its_experts(facts, spec, request)
        yield spec


def _with_fewer_parts(facts: Facts, cls: type, layer: Layer) -> Iterator[Layer]:
    yield layer
    if any(part.kind == "attention" for part in layer.parts):
        with suppress(NoMatch):  # its attention may be all that a kernel computes
            yield match_layer(facts, cls, attention=False)


def _with_its_experts(facts: Facts, spec: KernelSpec, request: Request) -> Iterator[KernelSpec]:
    """If their kernel would replace the layer's class too, as in Nemotron-H and Gemma 4."""
    recipe = next(recipe for recipe in catalog.recipes() if recipe.folder == "experts")
    request = Request(replaces=spec.context["stock"], quantized=request.quantized)
    try:
        own = next(experts.plan(recipe, facts, request))
    except UsageError:
        return
    if own.use.key == spec.use.key:
        yield replace(
            spec,
            summary=f"{spec.summary} It {own.summary}",
            context={**spec.context, "has_experts": True},
            limits=(*spec.limits, *own.limits),
            notes=(*spec.notes, *own.notes),
            own_files=own.own_files,
            hosted=replace(own, context={**own.context, "is_hosted": True}),
        )


def _spec(recipe: Recipe, facts: Facts, request: Request, cls: Any, layer: Layer) -> KernelSpec:
    copied = {part.how: part.method for part in layer.parts if part.method}
    methods = [*layer.methods, *copied.values()]
    kinds, formats = {part.kind for part in layer.parts}, facts.formats(request.quantized)
    *most, last = [name for kind, name in _NAMES.items() if kind in kinds]
    fused = f"{', '.join(most)} and {last}" if most else last
    from_transformers = {
        line for m in methods for line in m.from_transformers if line != m.stock_import
    }
    return KernelSpec(
        recipe,
        Use(key_for(facts, cls), request.name or "FusedLayer"),
        name=recipe.name,
        summary=f"replaces `{cls.__name__}` and fuses its {fused}. Every module and weight keeps "
        "its stock name." + f" It reads weights in {described(formats)} in place." * bool(formats),
        notes=(facts.stored.note,) if facts.stored.unread else (),
        context={
            "stock": cls.__name__,
            "cls": cls,
            "found": layer,
            "methods": methods,
            "has_experts": False,
            "formats": formats,
            "norm_class": next((p.how.split("(")[0] for p in layer.parts if p.kind == "norm"), ""),
            "compiles": compile_flag([] if _is_usual(facts, cls, layer) else facts.calls_of(cls)),
            "generates": generates(facts.twin),
            "is_proven": functools.cache(lambda: why_eager(facts.twin) is None),  # when written
            "home": lasting_name(facts.source.model_class.__module__),
            "is_own": is_models_own(cls),
            "described": _grouped(layer.parts),
            "imports": sorted({line for method in methods for line in method.imports}),
            "from_transformers": sorted({*from_transformers, methods[0].stock_import} - {""}),
        },
    )


def _is_usual(facts: Facts, cls: Any, layer: Layer) -> bool:
    """Whether the layer is norms, an MLP and the usual attention, which are known to compile."""
    known = {
        part.cls
        for part in layer.parts
        if part.kind in ("norm", "mlp")
        or (part.method and "split_heads" in names_read([ast.parse(part.method.source)]))
    }
    children = (c for path in facts.paths_by_class[cls] for c in facts.modules[path].children())
    return all(type(child) in known or is_torch_class(type(child)) for child in children)


def _grouped(parts: list[Part]) -> list[tuple[Part, list[str]]]:
    """Parts that differ only in their paths are described together."""
    groups: dict[str, tuple[Part, list[str]]] = {}
    for part in parts:
        groups.setdefault(repr(replace(part, path="")), (part, []))[1].append(part.path)
    return list(groups.values())


def _paths(facts: Facts, spec: KernelSpec, part: Part) -> list[str]:
    paths = (f"{layer}.{part.path}" for layer in facts.paths_by_class[spec.context["cls"]])
    return [path for path in paths if type(facts.modules.get(path)) is part.cls]


def covers(facts: Facts, spec: KernelSpec) -> list[str]:
    found = list(facts.paths_by_class[spec.context["cls"]])
    for part in spec.context["found"].parts:
        for path in _paths(facts, spec, part):
            found += [path, *(f"{path}.{name}" for name in part.skips)]
        found += ["causal_conv1d_fn"] * (part.kind in ("mixer", "convolution"))
    return found + (experts.covers(facts, spec.hosted) if spec.hosted else [])


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    saved = len(paths) * spec.context["found"].joins
    saved += experts.launches_saved(facts, spec.hosted, paths) if spec.hosted else 0
    for part in spec.context["found"].parts:
        found = _paths(facts, spec, part)
        if part.kind == "attention":
            saved += saved_in_attention(facts, found)
        elif part.kind == "mixer":
            saved += saved_in_mixers(facts, found)
        elif part.kind == "convolution":  # the count, the window's `cat` and its copy
            saved += 3 * len(found)
        elif part.kind in ("norm", "mlp"):
            saved += stock_launches(facts, found) - len(found) * (1 + (part.kind == "mlp"))
    return saved
