"""Pointing imports at modules that have moved, so that the owner's code follows them."""

import ast
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

Module = tuple[str, ...]


@dataclass(frozen=True)
class Relocation:
    moves: Mapping[str, str]  # files, from the old path to the new
    places: Mapping[Module, Module]  # every module, moved or not

    @classmethod
    def of(cls, moves: Mapping[str, str], paths: Iterable[str]) -> "Relocation":
        python = [path for path in paths if path.endswith(".py")]
        return cls(moves, {_module(path): _module(moves.get(path, path)) for path in python})

    def applied(self, path: str, source: str) -> str:
        """`source`, the text of the file at `path`, as it has to read after the moves."""
        if not (self.moves and path.endswith(".py")):
            return source
        try:
            nodes = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)]
        except (SyntaxError, ValueError):
            return source
        lines = source.split("\n")
        for node in sorted(nodes, key=lambda node: (-node.lineno, -node.col_offset)):
            span = slice(node.lineno - 1, node.end_lineno)
            lines[span] = self._rewritten(path, node, "\n".join(lines[span])).split("\n")
        return "\n".join(lines)

    def _rewritten(self, path: str, node: ast.ImportFrom, text: str) -> str:
        written = "." * node.level + (node.module or "")
        pairs = [self._follow(path, node, alias) or (written, alias) for alias in node.names]
        homes = list(dict.fromkeys(home for home, _ in pairs))
        if len(homes) == 1 and [alias for _, alias in pairs] == node.names:
            pattern = rf"\bfrom\s+{re.escape(written)}(?=\s+import\b)"
            return (
                text if homes == [written] else re.sub(pattern, f"from {homes[0]}", text, count=1)
            )
        indent = " " * node.col_offset
        if not text.startswith(indent) or ";" in text:  # it shares its line with other code
            return text
        names = {h: ", ".join(ast.unparse(a) for home, a in pairs if home == h) for h in homes}
        lines = [*re.findall("#.*", text), *(f"from {h} import {names[h]}" for h in homes)]
        return "\n".join(indent + line for line in lines)

    def _follow(
        self, path: str, node: ast.ImportFrom, alias: ast.alias
    ) -> tuple[str, ast.alias] | None:
        """Where `alias` is imported from after the moves, and by what name."""
        package = _package(path)
        start = package[: len(package) + 1 - node.level] if node.level else ()
        home = (*start, *filter(None, (node.module or "").split(".")))
        if moved := self.places.get((*home, alias.name)):
            home = moved[:-1]
            if moved[-1] != alias.name:
                alias = ast.alias(moved[-1], alias.asname or alias.name)
        else:
            home = self.places.get(home, home)
        if not node.level:
            return (".".join(home), alias) if home else None
        package = _package(self.moves.get(path, path))
        same = (ours == theirs for ours, theirs in zip(package, home, strict=False))
        shared = sum(itertools.takewhile(bool, same))
        dots = "." * (len(package) + 1 - shared)
        return (dots + ".".join(home[shared:]), alias) if shared else None


def _package(path: str) -> Module:
    return PurePosixPath(path.removeprefix("torch-ext/")).parent.parts


def _module(path: str) -> Module:
    stem = PurePosixPath(path).stem
    return _package(path) if stem == "__init__" else (*_package(path), stem)
