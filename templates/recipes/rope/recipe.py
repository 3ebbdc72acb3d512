"""The rotary function that a model registers for kernels, replaced with no Layout."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from kernelgen.card import Use
from kernelgen.errors import Refused
from kernelgen.internals import kernel_functions
from kernelgen.plan import limits
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.facts import Facts
from kernelgen.plan.launches import in_bfloat16, launches
from kernelgen.plan.probing import close, seeded
from kernelgen.plan.spec import KernelSpec, Request, ops

from ..attention.reference import rotate

KEY = "rotary_pos_emb"


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    users = {
        type(module): function
        for module in facts.modules.values()
        if (function := kernel_functions(module).get(KEY)) is not None
    }
    reason = None
    if not users:
        reason = "it registers no rotary function for kernels to replace"
    elif not all(map(facts.calls_of, users)):
        reason = "some modules that rotate don't run on the twin's inputs"
    elif not all(map(_is_standard, users.values())):
        reason = "its rotary function isn't the one that the recipe computes"
    if reason:
        raise Refused(
            f"The rope recipe doesn't apply to {facts.model_type}: {reason}.",
            f"See what does: kernelgen scan {facts.typed or facts.model_type}",
        )
    layer = request.name or "Rope"
    yield KernelSpec(
        recipe,
        Use(KEY, layer),
        name=recipe.name,
        summary="replaces the rotary embedding of q and k.",
        ops=ops("rope", "attention", "norm"),
        context={},
        limits=(limits.NOT_IN_TRAINING.format(layer=layer),),
    )


def _is_standard(function: Any) -> bool:
    if list(inspect.signature(function.forward).parameters) != [
        "q",
        "k",
        "cos",
        "sin",
        "unsqueeze_dim",
    ]:
        return False
    with seeded():
        q, k = torch.randn(2, 5, 4, 8), torch.randn(2, 5, 2, 8)
        cos, sin = torch.randn(2, 2, 5, 8)
        try:
            found = function(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
        except RuntimeError:  # it wants angles of another shape
            return False
    return all(close(y.transpose(1, 2), rotate(x, cos, sin)) for x, y in zip((q, k), found))


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    functions = [f for module in facts.modules.values() if (f := kernel_functions(module).get(KEY))]
    heads, angles = in_bfloat16((torch.ones(1, 2, 1, 8), torch.ones(1, 1, 8)))
    return len(functions) * (launches(functions[0], heads, heads, angles, angles) - 2)
