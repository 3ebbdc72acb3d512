"""Attention: one projection and one launch make q, k and v; the rest is stock."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from ...core.card import Use
from ...core.errors import Refused, UsageError
from ...plan import limits, rules
from ...plan import stock_code as code
from ...plan.assumptions import relied_on
from ...plan.compiling import compile_flag
from ...plan.facts import Facts
from ...plan.launches import stock_launches
from ...plan.probing import NoMatch, agreed, choose_class
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock import skips_as_built, stock_as_code
from ..norm.match import Norm, match_norms
from .match import Attention, match_attention

MERGED = "qkv_proj"
_PROVIDED = ("project", "rms_norm", "rope", "split_heads")


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.stateless or request.keep_projections:
        raise UsageError(
            "The attention recipe merges q, k and v in a Layout.",
            f"To leave them as they are: {facts.command('new', 'rope')}",
        )
    cls, (found, init) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls), "attention", recipe.hint
    )
    unmerged = Attention(found.forward, (), found.rotations) if found.rotations else None
    try:
        yield _spec(recipe, facts, request, cls, found, init)
    except Refused:  # another part of the model has weights of the same names
        if not unmerged:
            raise
    if unmerged and found.projections:
        yield _spec(recipe, facts, request, cls, unmerged, init)


def _spec(
    recipe: Recipe,
    facts: Facts,
    request: Request,
    cls: type,
    found: Attention,
    init: code.InitSignature,
) -> KernelSpec:
    stock = facts.modules[facts.paths_by_class[cls][0]]
    parts = found.projections if found.projections[1:] else ()
    local = rules.merged(stock, parts, MERGED, sizes="qkv_sizes") if parts else []
    projection = found.projections[0] if len(found.projections) == 1 else MERGED
    forward = found.fused(
        f"qkv = project({{x}}, self.{projection})", "self.qkv_sizes", "self.head_counts"
    )
    norms = _loose_norms(facts, cls, found)
    code.rewrite(forward, lambda node: _through_ops(node, stock, norms))
    norm_calls = [code.statement(f"self.{name}") for name in norms]
    moved = [limits.NEW_NAMES, limits.NO_QUANTISED_SAVE]
    merged = [*moved, limits.merged_names(parts, MERGED)] if parts else []
    does = _summary(found, norms)
    carried = code.carry(cls, forward, provided=_PROVIDED)
    assumed = found.assumed(facts, cls) | relied_on(facts, cls, norm_calls)
    skips = skips_as_built([*(found.head.norms if found.head else ()), *norms])
    return KernelSpec(
        recipe,
        Use(facts.key_for(cls), request.name or "FusedAttention"),
        name=recipe.name,
        summary=f"replaces `{cls.__name__}`: {does}.",
        context={
            "stock": cls.__name__,
            "does": does[0].upper() + does[1:],
            "found": found,
            "head": found.head,
            "bias": bool(parts) and stock.get_submodule(parts[0]).bias is not None,
            "projection": projection,
            "forward": carried,
            "init": init,
            "compiles": compile_flag([] if found.head else facts.calls_of(cls)),
            "assumed": assumed,
            "description": stock_as_code(assumed, skips, carried.fingerprint),
        },
        rules=rules.require_for_class(facts, cls, local),
        limits=tuple(merged),
    )


def _match(facts: Facts, cls: Any) -> tuple[Attention, code.InitSignature]:
    found = match_attention(facts, cls)
    code.require_importable(cls)
    if not found.head and not found.rotations:
        raise NoMatch("it has no rotary step that a kernel computes", "new", "decoder-layer")
    return found, code.signature_of(cls.__init__)


def _loose_norms(facts: Facts, cls: type, found: Attention) -> dict[str, Norm]:
    """The weighted RMSNorms that the forward calls outside `split_heads`, by name."""
    modules = [facts.modules[path] for path in facts.paths_by_class[cls]]
    lines = found.cut.tail if found.cut else found.forward.body
    norms = {}
    for name in sorted({code.own_attribute(n) or "" for line in lines for n in ast.walk(line)}):
        children = [child for m in modules for n, child in m.named_children() if n == name]
        if children and getattr(getattr(children[0], "weight", None), "ndim", 0) == 1:
            with suppress(NoMatch):
                norm = agreed(match_norms(children), "formula")
                if norm.op == "rms_norm" and norm.weight == "weight":
                    norms[name] = norm
    return norms


def _through_ops(node: ast.AST, stock: nn.Module, norms: dict[str, Norm]) -> ast.AST | None:
    if not (isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords):
        return None
    name, x = code.own_attribute(node.func) or "", ast.unparse(node.args[0])
    if norm := norms.get(name):
        return code.expression(
            norm.in_layer(x, f"self.{name}.weight", "", norm.eps_of(f"self.{name}"))
        )
    if type(getattr(stock, name, None)) is nn.Linear:
        return code.expression(f"project({x}, self.{name})")
    return None


def _summary(found: Attention, norms: dict[str, Norm]) -> str:
    if found.head:
        return "one projection and one launch make q, k and v"
    steps = ["its input's projections are one matmul"] * bool(found.projections)
    steps += ["each norm is one launch"] * bool(norms)
    return ", and ".join(filter(None, [", ".join(steps), "the rotary step is one launch"]))


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    cls, found = type(facts.modules[paths[0]]), spec.context["found"]
    inside = (f"{path}.{name}" for name in _loose_norms(facts, cls, found) for path in paths)
    norms = [path for path in inside if path in facts.modules]
    own = len(paths) * found.launches_saved(facts.calls_of(cls)[0])
    return own + stock_launches(facts, norms) - len(norms)
