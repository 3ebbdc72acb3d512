"""Names as people type them, and as packages, modules and classes spell them."""

import keyword
import re

from ..errors import UsageError
from ..project import PACKAGE_NAME

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+")


def folded(name: str) -> str:
    """The same for `RMSNorm`, `rms_norm` and ` rms-norm `."""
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
    return "".join(word.capitalize() for word in package_name(typed).split("-"))
