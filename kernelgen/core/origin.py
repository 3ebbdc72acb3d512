"""What `--from` and `--example` name, as it is typed and as `kernelgen.toml` records it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UsageError
from .project import MANIFEST, Project, StrPath, require_text

ORIGINAL = "original"  # a project's folder for its copies of that code
_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_WAYS = "Write FILE.py:OBJECT or package.module:OBJECT, such as --from model.py:Model"


@dataclass(frozen=True)
class Origin:
    place: str  # a file, or a dotted module
    name: str  # of the class or the function
    example: str | None = None  # the file with the example's arguments, if that is another

    def __str__(self) -> str:
        return f"{self.place}:{self.name}"

    @property
    def file(self) -> str | None:
        return self.place if self.place.endswith(".py") else None

    @property
    def module(self) -> str:
        return "" if self.file else self.place

    @staticmethod
    def parse(text: StrPath, example: StrPath | None = None) -> "Origin":
        typed = os.fspath(text)
        require_text(typed, "--from")
        place, _, name = (part.strip() for part in typed.rpartition(":"))
        place = place.removesuffix(":")  # as pytest writes it
        if not (_DOTTED.fullmatch(name) and (place.endswith(".py") or _DOTTED.fullmatch(place))):
            raise UsageError(f"Can't read --from {typed!r}.", _WAYS)
        return Origin(place, name, None if example is None else os.fspath(example).strip())

    @staticmethod
    def path(name: str | None, folder: Path) -> Path | None:
        if name is None:
            return None
        # Not Path's own methods: they raise on an unknown user and on a name that is too long.
        path = os.path.abspath(folder / os.path.expanduser(name))  # noqa: PTH100, PTH111
        if not (name.endswith(".py") and os.path.isfile(path)):  # noqa: PTH113
            raise UsageError(f"There is no Python file {path}.", "Check its name and its folder.")
        return Path(path)

    def record(self) -> dict[str, str]:
        return {"from": str(self)} | ({"example": self.example} if self.example else {})

    @staticmethod
    def recorded(request: Mapping[str, Any], root: Path) -> tuple["Origin", Path]:
        """A kernel's origin, and the folder of the project that its paths start from."""
        values = [request.get(key, "") for key in ("name", "from", "example")]
        if not all(isinstance(value, str) for value in values) or not values[0].isidentifier():
            raise UsageError(f"{MANIFEST}: a kernel's `request` is damaged.", "Restore it.")
        return Origin.parse(values[1], values[2] or None), root / folder_for(values[0])


def folder_for(kernel: str) -> str:
    """Each kernel has a copy of its own, so that a later one's files never replace its oracle."""
    return f"{ORIGINAL}/{kernel}"


def refuse_a_model(project: Project, model: object) -> None:
    if model is not None and not project.has_model:
        raise UsageError(
            f"{project.name} was written with --from, so it has no model of Transformers.",
            "Leave out --model.",
        )
