"""The one argument of every check: the set-up, with the models and layers that checks share."""

from collections.abc import Callable
from typing import TypeVar

from .models import Models
from .pairs import Pair, find_pairs
from .setup import Setup
from .true_sizes import TrueSizes
from .verdict import Skipped, shared

T = TypeVar("T")


class Subject(Setup):
    @shared
    def models(self) -> Models:
        return Models(self)

    @shared
    def pairs(self) -> list[Pair]:
        """Each kernel beside the stock modules that it replaces, at the twin's sizes."""
        if not self.replacements:
            raise Skipped("The package has only a loss, which `loss` checks.")
        return find_pairs(self.models)

    @shared
    def true_sizes(self) -> TrueSizes:
        return TrueSizes(self.models, self.pairs)

    @property
    def true_pairs(self) -> list[Pair]:
        """The same at the model's true sizes. One layer may have a pair for each kind of size."""
        return self.true_sizes.pairs

    def once(self, make: Callable[["Subject"], T]) -> T:
        """`make(self)`, computed only for the first check that asks."""
        return shared(make).__get__(self)
