"""The user's request, and the specification of the kernel to write for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..core.card import Use
from ..core.project import BACKENDS

if TYPE_CHECKING:
    from ..model.original import Original
    from .chain import Chain


@dataclass(frozen=True)
class Recipe:
    """One table of a `recipe.toml`."""

    name: str
    folder: str
    command: Literal["new", "fuse"]
    summary: str
    # A word that such classes usually have in their names. It only decides whose refusal is
    # reported: matching goes by behaviour.
    hint: str = ""
    instead_of: str | None = None  # `optimize` skips this recipe if it has taken that one
    # Last resorts are tried in this order when no other recipe fits. They have no name to ask for.
    last_resort: int = 0
    backends: tuple[str, ...] = BACKENDS
    # How many widths `bench --shape` can set: 1 for a norm, 2 for an MLP (hidden, intermediate).
    widths: int = 0
    reads_formats: bool = False  # of quantised weights
    torch_peer: str = ""  # the class in torch.nn that computes the same, which bench also times


@dataclass(frozen=True)
class Rule:
    """Checkpoint keys that end in `sources` load into the one that ends in `target`."""

    sources: tuple[str, ...]
    target: str
    # If the merged parts can differ in size, the Layout attribute that lists their sizes.
    sizes: str | None = None
    # It holds only in the inner model that has the Layout, as a tower has the same names.
    inside: bool = False

    def under(self, source_prefix: str, target_prefix: str) -> "Rule":
        sources = tuple(source_prefix + source for source in self.sources)
        return Rule(sources, target_prefix + self.target, self.sizes)


@dataclass(frozen=True)
class Request:
    name: str | None = None  # set if the user names the kernel
    replaces: str | None = None
    chain: "Chain | None" = None
    original: "Original | None" = None  # what `--from` names
    renames: Mapping[str, str] = field(default_factory=dict)
    merges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # merged name -> parts
    stateless: bool = False
    keep_projections: bool = False
    stock_names: bool = False  # no weight is renamed
    quantized: tuple[str, ...] = ()  # formats to read, beside any that the checkpoint is stored in


@dataclass(frozen=True)
class KernelSpec:
    recipe: Recipe
    use: Use
    name: str  # the default name of a new project
    summary: str
    context: Mapping[str, Any]  # for the recipe's templates
    rules: tuple[Rule, ...] = ()
    limits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # printed when the kernel is written
    # Source files generated for this kernel, by their paths inside the package.
    own_files: Mapping[str, str] = field(default_factory=dict)
    # Another recipe's kernel for the same class. A class has one Layout, so this one's sets it up.
    hosted: "KernelSpec | None" = None
    layers_template: str = "layers"  # in the recipe's folder

    @property
    def is_function(self) -> bool:
        """Whether `layer` names a function that the package exports, and not a class."""
        return self.layers_template == "function"

    @property
    def layer(self) -> str:
        return self.use.layer
