"""Replaces the rotary function that a model registers for kernels. It needs no Layout."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from ...compat.kernels import kernel_functions
from ...core.card import Use
from ...core.errors import Refused
from ...model import Twin, watch
from ...plan import limits
from ...plan.facts import Facts
from ...plan.launches import in_bfloat16, launches
from ...plan.spec import KernelSpec, Recipe, Request
from ..attention.rotation import Style, match_rotation

KEY = "rotary_pos_emb"


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    users = {
        type(module): function
        for module in facts.modules.values()
        if (function := kernel_functions(module).get(KEY)) is not None
    }
    reason, styles = None, set(map(_style, users.values()))
    if not users:
        reason = "it registers no rotary function for kernels to replace"
    elif not all(map(facts.calls_of, users)):
        reason = "the twin never calls some of the modules that use it"
    elif not _is_called(facts.twin):
        reason = "it registers a rotary function, but never calls it"
    elif len(styles) > 1 or None in styles:
        reason = "its rotary function isn't the one that the recipe computes"
    if reason:
        raise Refused(
            f"The rope recipe doesn't apply to {facts.model_type}: {reason}.",
            f"See what does: {facts.scan_command}",
        )
    layer = request.name or "Rope"
    yield KernelSpec(
        recipe,
        Use(KEY, layer),
        name=recipe.name,
        summary="replaces the rotary embedding of q and k.",
        context={"style": styles.pop()},
        limits=limits.stateless(layer),
    )


def _functions(modules: Iterable[Any]) -> list[Any]:
    return [function for module in modules if (function := kernel_functions(module).get(KEY))]


def _is_called(twin: Twin) -> bool:
    calls: list[Any] = []
    with ExitStack() as hooks:
        for function in _functions(twin.model.modules()):
            hooks.enter_context(function.register_forward_pre_hook(lambda f, _: calls.append(f)))
        watch(twin)
    return bool(calls)


def _style(function: Any) -> Style | None:
    if list(inspect.signature(function.forward).parameters) != [
        "q",
        "k",
        "cos",
        "sin",
        "unsqueeze_dim",
    ]:
        return None
    q, k = torch.empty(2, 4, 5, 8), torch.empty(2, 2, 5, 8)
    for angles in (torch.empty(2, 5, 8), torch.empty(2, 5, 4)):
        found = match_rotation(function, [q, k, angles, angles])
        if found and (found.head_dim, found.angles) == (1, (2, 3)):
            return found.style
    return None


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    functions = _functions(facts.modules.values())
    width = 4 if spec.context["style"].angles == "pairs" else 8
    heads, angles = in_bfloat16((torch.ones(1, 2, 1, 8), torch.ones(1, 1, width)))
    return len(functions) * (launches(functions[0], heads, heads, angles, angles) - 1)
