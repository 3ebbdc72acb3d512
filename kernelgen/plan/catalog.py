"""The recipes, each declared by the `recipe.toml` in its folder. Listing them imports nothing."""

import functools
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from ..paths import RECIPES
from ..project import BACKENDS
from .names import folded

if TYPE_CHECKING:
    from .facts import Facts
    from .spec import KernelSpec, Request


@dataclass(frozen=True)
class Recipe:
    name: str
    folder: str
    command: Literal["new", "fuse"]
    summary: str
    # A word in the names of likely classes. It picks which misses are reported, never a match.
    hint: str = ""
    instead_of: str | None = None  # a recipe that does all that this one does
    # A last resort takes whatever the others leave, and isn't asked for by name.
    last_resort: bool = False
    backends: tuple[str, ...] = BACKENDS

    def plan(self, facts: "Facts", request: "Request") -> Iterator["KernelSpec"]:
        """Ways to write the kernel, best first. Raises `Refused` if the recipe doesn't apply."""
        return self._code.plan(self, facts, request)

    def launches_saved(self, facts: "Facts", spec: "KernelSpec", paths: list[str]) -> int:
        """For each token decoded, by a kernel that replaces the modules at `paths`."""
        return self._code.launches_saved(facts, spec, paths)

    @property
    def _code(self) -> ModuleType:
        return import_module(f"kernelgen.recipes.{self.folder}.recipe")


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
