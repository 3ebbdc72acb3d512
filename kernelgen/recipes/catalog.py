"""The recipes, each declared by the `recipe.toml` in its folder. Listing them imports nothing."""

import functools
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ..core.paths import RECIPES
from ..plan.names import folded
from ..plan.spec import KernelSpec, Recipe, Request

if TYPE_CHECKING:
    from ..plan.facts import Facts


@functools.cache
def recipes() -> tuple[Recipe, ...]:
    found = [
        Recipe(name, path.parent.name, **fields)
        for path in RECIPES.glob("*/recipe.toml")
        for name, fields in tomllib.loads(path.read_text(encoding="utf-8")).items()
    ]
    return tuple(sorted(found, key=lambda recipe: (recipe.last_resort, recipe.name)))


def find_recipe(typed: str) -> Recipe | None:
    named = (recipe for recipe in recipes() if not recipe.last_resort)
    return next((recipe for recipe in named if folded(recipe.name) == folded(typed)), None)


def plan(recipe: Recipe, facts: "Facts", request: Request) -> Iterator[KernelSpec]:
    """Ways to write the kernel, best first. Raises `Refused` if the recipe doesn't apply."""
    from ..plan.conflicts import replaced_paths  # these bring torch
    from ..plan.own_code import ONLY_THIS_CODE, record_of
    from ..plan.rules import confined

    record = record_of(facts)
    for spec in _code(recipe).plan(recipe, facts, request):
        yield replace(
            spec,
            rules=confined(facts, replaced_paths(facts, spec.use), spec.rules),
            limits=spec.limits + (ONLY_THIS_CODE,) * bool(record),
            own_files={**spec.own_files, **record},
        )


def launches_saved(facts: "Facts", spec: KernelSpec, paths: list[str]) -> int:
    """For each token decoded, by a kernel that replaces the modules at `paths`."""
    return _code(spec.recipe).launches_saved(facts, spec, paths)


def covers(facts: "Facts", spec: KernelSpec, paths: list[str]) -> list[str]:
    """The modules whose own work the kernel takes over. A recipe says so if they aren't `paths`."""
    code = _code(spec.recipe)
    return code.covers(facts, spec) if hasattr(code, "covers") else paths


def _code(recipe: Recipe) -> ModuleType:
    return import_module(f".{recipe.folder}.recipe", __package__)
