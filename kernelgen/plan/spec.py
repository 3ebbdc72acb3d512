"""What the user asked for, and the kernel that answers it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..card import Use
from .catalog import Recipe

if TYPE_CHECKING:
    from .chain import Chain


@dataclass(frozen=True)
class Rule:
    """Checkpoint keys that end in `sources` load into the one that ends in `target`."""

    sources: tuple[str, ...]
    target: str
    # Where parts may be unequal: the Layout's attribute that lists their sizes.
    sizes: str | None = None

    def under(self, source_prefix: str, target_prefix: str) -> "Rule":
        sources = tuple(source_prefix + source for source in self.sources)
        return Rule(sources, target_prefix + self.target, self.sizes)


@dataclass(frozen=True)
class Request:
    name: str | None = None  # where the user, and not the recipe, names the kernel
    replaces: str | None = None
    chain: "Chain | None" = None
    renames: Mapping[str, str] = field(default_factory=dict)
    merges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by the merged name
    stateless: bool = False
    keep_projections: bool = False


@dataclass(frozen=True)
class KernelSpec:
    recipe: Recipe
    use: Use
    name: str  # of a project that starts with this kernel
    summary: str
    # Recipe folders whose code the kernel needs, each with the name that it gets in the package.
    ops: Mapping[str, str]
    context: Mapping[str, Any]  # for the recipe's templates
    rules: tuple[Rule, ...] = ()
    limits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # for the user, once

    @property
    def layer(self) -> str:
        return self.use.layer


def ops(*folders: str) -> dict[str, str]:
    return {folder: folder for folder in folders}
