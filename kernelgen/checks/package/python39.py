"""The package runs on Python 3.9, as the Hub asks."""

import ast
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ruff import find_ruff_bin

from ..harness.subject import Subject
from ..harness.verdict import Skipped, fail_on
from ..places import source_name

_NEWER_KEYWORDS = {"zip": {"strict"}, "dataclass": {"slots", "kw_only", "match_args"}}


def run(subject: Subject) -> str:
    problems = _newer_syntax(subject, "py39")
    for file, tree in subject.sources:
        problems += [f"{file}:{line}: {what} needs Python 3.10" for line, what in _newer(tree)]
    # The loader needs 3.10 too, so that harms no user, and isn't a reason to hold back a push.
    if problems and subject.package.is_builders and not _newer_syntax(subject, "py310"):
        raise Skipped(f"It needs Python 3.10, as today's loader does. First at {problems[0]}")
    fail_on(problems, "code for a newer Python. Write Optional[X] for X | None, and if for match.")
    return "Nothing in it needs a Python after 3.9."


def _newer_syntax(subject: Subject, python: str) -> list[str]:
    files = [path for variant in subject.variants for path in variant.rglob("*.py")]
    # Ruff reports newer syntax by itself; FA102 is `X | None` in an annotation that gets evaluated.
    options = f"check --isolated --no-cache --ignore-noqa --exit-zero --target-version={python}"
    command = [find_ruff_bin(), *options.split(), "--select=FA102", "--output-format=json", *files]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [
        f"{source_name(subject.package, Path(item['filename']))}:{item['location']['row']}: "
        f"{item['message']}"
        for item in found
    ]


def _newer(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).removeprefix("dataclasses.")
        for keyword in _NEWER_KEYWORDS.get(name, set()) & {k.arg for k in call.keywords}:
            yield call.lineno, f"{name}({keyword}=)"
        if name == "isinstance" and isinstance(call.args[-1], ast.BinOp):
            yield call.lineno, "isinstance with |"
