"""Where the files that kernelgen renders and copies are."""

from pathlib import Path

from .. import templates

RECIPES = Path(__file__).parents[1] / "recipes"
PROJECT_TEMPLATE = Path(*templates.__path__, "project")
PACKAGE_TEMPLATE = Path(*templates.__path__, "package")
KERNEL_TESTS = Path(*templates.__path__, "kernel_tests")
ACCURACY = PROJECT_TEMPLATE / "{{cookiecutter.name}}/tests/accuracy.py"
