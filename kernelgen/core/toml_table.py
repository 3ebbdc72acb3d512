"""Reading typed values from a TOML file that people edit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import UsageError, suggest

T = TypeVar("T")
_KINDS = {str: "a quoted string", int: "a whole number", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class TomlTable:
    """A table whose errors name the file, the table and the key."""

    values: Mapping[str, Any]
    file: Path
    name: str = ""

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise UsageError(
                f"{self.file} has no {self.place(key)}.", "Add it: see docs/projects.md."
            )
        return self._typed(key, self.values[key], kind, _KINDS[kind])

    def optional(self, key: str, kind: type[T]) -> T:
        return self.get(key, kind) if key in self.values else kind()

    def each(self, key: str, kind: type[T]) -> list[T]:
        wanted = f"a list, each item {_KINDS[kind]}"
        return [self._typed(key, item, kind, wanted) for item in self.get(key, list)]

    def table(self, key: str) -> "TomlTable":
        return TomlTable(self.optional(key, dict), self.file, f"{self.name}.{key}".lstrip("."))

    def text(self, key: str) -> str | None:
        return self.get(key, str) if key in self.values else None

    def texts(self, key: str) -> list[str]:
        return self.each(key, str) if key in self.values else []

    def allow_only(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                message = f"{self.file} has an unknown key {self.place(key)}."
                raise UsageError(message, suggest(key, known))

    def error(self, key: str, fix: str) -> UsageError:
        return UsageError(f"{self.file}: {self.place(key)} holds {self.values.get(key)!r}.", fix)

    def place(self, key: str) -> str:
        return f"`{key}` under [{self.name}]" if self.name else f"`{key}`"

    def _typed(self, key: str, value: Any, kind: type[T], wanted: str) -> T:
        if type(value) is not kind:
            raise self.error(key, f"Make it {wanted}.")
        return value.strip() if isinstance(value, str) else value  # type: ignore[return-value]
