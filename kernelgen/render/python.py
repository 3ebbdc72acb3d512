"""Generated Python: tidied by ruff, and merged into a `layers.py` that its owner has edited."""

import ast
import subprocess
from collections.abc import Sequence

from ruff import find_ruff_bin

_OPTIONS = ["--isolated", "--no-cache", "--quiet", "--target-version=py39", "--line-length=100"]
_IMPORTS = (ast.Import, ast.ImportFrom)
_GUARD = "HAS_TRANSFORMERS"


def formatted(source: str) -> str:
    """Users' names decide where lines break, so no template can be formatted in advance."""
    return _ruff(["format"], source)


def tidy(source: str, module: str) -> str:
    """Formatted, with its imports sorted and the unused ones gone."""
    return formatted(_fix(source, module, "F401,I001"))


def merge_layers(existing: str, addition: str, module: str) -> str:
    """`existing`, with the imports of `addition` among its own and the classes at its end."""
    ours, theirs = ast.parse(addition).body, ast.parse(existing).body
    our_lines, lines = addition.split("\n"), existing.rstrip().split("\n")

    def text(nodes: Sequence[ast.stmt]) -> list[str]:
        return [line for n in nodes for line in our_lines[n.lineno - 1 : n.end_lineno]]

    top = [node for node in theirs if isinstance(node, _IMPORTS)]
    start = top[0].lineno - 1 if top else 0
    imports = [node for node in ours if isinstance(node, _IMPORTS)]
    future = [node for node in imports if _is_future(node)]
    after_future = max((node.end_lineno or 0 for node in top if _is_future(node)), default=start)
    inserts = [(after_future, text([n for n in imports if n not in future])), (start, text(future))]

    guard, their_guard = _guard(ours), _guard(theirs)
    if guard and their_guard:
        first, last = their_guard.body[0], their_guard.handlers[0].body[-1]
        inserts.append((first.lineno - 1, text([n for n in guard.body if isinstance(n, _IMPORTS)])))
        inserts.append((last.end_lineno or 0, text(guard.handlers[0].body[1:])))
    elif guard:
        inserts.append(((top[-1].end_lineno or 0) if top else 0, ["", *text([guard])]))
    for position, new in sorted(inserts, key=lambda insert: -insert[0]):
        lines[position:position] = new

    first_class = next(node for node in ours if isinstance(node, ast.ClassDef))
    merged = "\n".join([*lines, "", "", *our_lines[first_class.lineno - 1 :]])
    return _fix(merged, module, "I001")


def relative_imports(source: str) -> set[str]:
    """The first name after the dots, for each relative import."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            found |= {node.module.split(".")[0]} if node.module else {a.name for a in node.names}
    return found


def _guard(body: Sequence[ast.stmt]) -> ast.Try | None:
    guards = (node for node in body if isinstance(node, ast.Try) and node.handlers)
    return next((node for node in guards if _GUARD in ast.unparse(node)), None)


def _is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _fix(source: str, module: str, rules: str) -> str:
    sections = ["--config=src=[]", f"--config=lint.isort.known-first-party=['{module}']"]
    return _ruff(["check", "--fix-only", f"--select={rules}", *sections], source)


def _ruff(arguments: list[str], source: str) -> str:
    command = [find_ruff_bin(), *arguments, *_OPTIONS, "-"]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, encoding="utf-8", check=True
    ).stdout
