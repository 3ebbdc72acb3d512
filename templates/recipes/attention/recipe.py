"""An attention class: q, k and v come from one projection and one launch; the rest is its own."""

import ast
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from kernelgen.card import Use
from kernelgen.errors import UsageError
from kernelgen.plan import limits, rules
from kernelgen.plan import stock_code as code
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.facts import Facts
from kernelgen.plan.launches import in_bfloat16, launches
from kernelgen.plan.probing import NoMatch, agreed, choose_class
from kernelgen.plan.spec import KernelSpec, Request, ops

from .match import Cut, Head, cut, head_function, match_head

MERGED = "qkv_proj"


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.stateless or request.keep_projections:
        raise UsageError(
            "The attention recipe merges q, k and v in a Layout.",
            f"To leave them as they are: {facts.command('new', 'rope')}",
        )
    cls, (parts, head, init) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls), "attention", recipe.hint
    )
    layer = request.name or "FusedAttention"
    stock = facts.modules[facts.paths_by_class[cls][0]]
    merges = len(head.projections) == 3
    local = rules.merged(stock, head.projections, MERGED, sizes="qkv_sizes") if merges else []
    projection = MERGED if merges else head.projections[0]
    forward = _forward(parts, head, projection, stock)
    merged = (
        [limits.NO_QUANTISED_SAVE, limits.merged_names(head.projections, MERGED)] if merges else []
    )
    yield KernelSpec(
        recipe,
        Use(facts.key_for(cls), layer),
        name=recipe.name,
        summary=f"replaces `{cls.__name__}`: one projection and one launch make q, k and v.",
        ops=ops("attention", "norm", "mlp"),
        context={
            "stock": cls.__name__,
            "head": head,
            "projection": projection,
            "forward": code.carry(cls, forward, provided=["project", "split_heads"]),
            "init": init,
        },
        rules=rules.require_for_class(facts, cls, local),
        limits=(limits.PATCHES_STAY, limits.RECORDERS_CHANGE, *merged),
    )


def _match(facts: Facts, cls: Any) -> tuple[Cut, Head, code.Signature]:
    calls = facts.calls_of(cls)
    if not calls or not list(calls[0].module.children()):
        raise NoMatch("it doesn't run on the twin's inputs")
    parts = cut(cls, dict(calls[0].module.named_children()))
    head = agreed([match_head(parts, call) for call in calls], "way to q, k and v")
    return parts, head, code.signature_of(cls.__init__)


def _forward(parts: Cut, head: Head, projection: str, stock: nn.Module) -> ast.FunctionDef:
    arguments = ["qkv", *parts.angles, "self.head_counts"]
    if head.norm:
        arguments += [f"self.{name}" for name in head.norms]
        arguments.append(head.norm.eps_of(f"self.{head.norms[0]}"))
        arguments += [f"offset={head.norm.offset}"] if head.norm.offset else []
    forward = copy.deepcopy(parts.forward)
    forward.body = [
        *parts.kept,
        code.statement(f"qkv = project({forward.args.args[1].arg}, self.{projection})"),
        code.statement(f"{', '.join(parts.results)} = split_heads({', '.join(arguments)})"),
        *copy.deepcopy(parts.tail),
    ]

    def through_project(node: ast.AST) -> Any:
        if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            name = code.own_attribute(node.func)
            if name and type(getattr(stock, name, None)) is nn.Linear:
                return code.expression(f"project({ast.unparse(node.args[0])}, self.{name})")
        return None

    code.rewrite(forward, through_project)
    return forward


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    call = facts.calls_of(type(facts.modules[paths[0]]))[0]
    module, args, kwargs = in_bfloat16((call.module, call.args, dict(call.kwargs)))
    head = head_function(cut(type(module), dict(module.named_children())), module)
    return len(paths) * (launches(head, module, *args, **kwargs) - 2)
