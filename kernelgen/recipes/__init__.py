"""Makes `templates/recipes/` importable, as `kernelgen.recipes.<name>`."""

from ..paths import RECIPES

__path__ = [str(RECIPES)]
