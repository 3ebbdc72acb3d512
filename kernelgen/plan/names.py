"""Converts a name that the user typed to a package, module or class name."""

import keyword
import re

from ..core.errors import UsageError
from ..core.project import PACKAGE_NAME

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+")


def folded(name: str) -> str:
    """A form for comparing names: `RMSNorm`, `rms_norm` and ` rms-norm ` all give `rmsnorm`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def package_name(typed: str) -> str:
    name = "-".join(word.lower() for word in _WORD.findall(typed))
    usable = PACKAGE_NAME.fullmatch(name) and not keyword.iskeyword(name)
    if not usable or re.search(r"[^A-Za-z0-9 _-]", typed.strip()):
        raise UsageError(
            f"{typed!r} can't name a kernel.",
            "Use two or more letters, digits or hyphens, starting with a letter: my-op",
        )
    return name


def module_name(typed: str) -> str:
    return package_name(typed).replace("-", "_")


def class_name(typed: str) -> str:
    name = "".join(word.capitalize() for word in package_name(typed).split("-"))
    if keyword.iskeyword(name):
        raise UsageError(f"{name} is a Python keyword.", f"Use another name: my-{name.lower()}")
    return name
