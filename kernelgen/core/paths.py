"""Where the files that kernelgen renders and copies are."""

from pathlib import Path

_KERNELGEN = Path(__file__).parents[1]
RECIPES = _KERNELGEN / "recipes"
PROJECT_TEMPLATE = _KERNELGEN / "templates" / "project"
PACKAGE_TEMPLATE = _KERNELGEN / "templates" / "package"
