"""The package runs on Python 3.9, as the Hub asks."""

import ast
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ruff import find_ruff_bin

from ..harness.subject import Subject
from ..harness.verdict import fail_on
from ..places import source_name

_NEWER_KEYWORDS = {"zip": {"strict"}, "dataclass": {"slots", "kw_only", "match_args"}}


def run(subject: Subject) -> str:
    files = [path for variant in subject.variants for path in variant.rglob("*.py")]
    # Ruff reports newer syntax by itself; FA102 is `X | None` in an annotation that gets evaluated.
    options = "check --isolated --no-cache --ignore-noqa --exit-zero --target-version=py39"
    command = [find_ruff_bin(), *options.split(), "--select=FA102", "--output-format=json", *files]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    problems = [
        f"{source_name(subject.package, Path(item['filename']))}:{item['location']['row']}: "
        f"{item['message']}"
        for item in found
    ]
    for file, tree in subject.sources:
        problems += [f"{file}:{line}: {what} needs Python 3.10" for line, what in _newer(tree)]
    fail_on(problems, "code for a newer Python. Write Optional[X] for X | None, and if for match.")
    return "Nothing in it needs a Python after 3.9."


def _newer(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func).removeprefix("dataclasses.")
        for keyword in _NEWER_KEYWORDS.get(name, set()) & {k.arg for k in call.keywords}:
            yield call.lineno, f"{name}({keyword}=)"
        if name == "isinstance" and isinstance(call.args[-1], ast.BinOp):
            yield call.lineno, "isinstance with |"
