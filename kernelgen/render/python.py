"""Generated Python: tidied by ruff, and merged into a `layers.py` that its owner has edited."""

import ast
import re
import subprocess
from collections.abc import Sequence

from ruff import find_ruff_bin

from ..core.errors import UsageError

_OPTIONS = ["--isolated", "--no-cache", "--quiet", "--target-version=py39", "--line-length=100"]
_IMPORTS = (ast.Import, ast.ImportFrom)
_GUARD = "HAS_TRANSFORMERS"
_GONE = "\0"  # holds the place of a line that is left out


def formatted(source: str) -> str:
    """Run `ruff format`. Line breaks depend on the user's names, so a template can't fix them."""
    return _ruff(["format"], source)


def tidy(source: str, module: str) -> str:
    """Formatted, with its imports sorted and the unused ones gone."""
    tidied = formatted(_fix(source, module, "F401,I001"))
    _refuse_shadowing(ast.parse(tidied).body, ())
    return tidied


def sorted_imports(source: str) -> str:
    return _fix(source, "", "I001")


def undefined_names(source: str) -> set[str]:
    report = _ruff(["check", "--select=F821", "--exit-zero", "--output-format=concise"], source)
    return set(re.findall(r"Undefined name `(\w+)`", report))


def merge_layers(existing: str, addition: str, module: str) -> str:
    """Add the imports of `addition` to those of `existing`, and append the rest of it."""
    theirs = ast.parse(existing).body
    ours = ast.parse(addition).body
    our_lines, lines = addition.split("\n"), existing.rstrip("\n").split("\n")
    # Two functions from one file may both bring a helper or a constant of it.
    helpers = [node for node in ours if isinstance(node, ast.FunctionDef | ast.Assign)]
    for node in set(helpers) - set(_missing(helpers, theirs)):
        ours.remove(node)
        our_lines[node.lineno - 1 : node.end_lineno] = [_GONE] * (
            (node.end_lineno or 0) - node.lineno + 1
        )
    _refuse_shadowing(ours, theirs)

    def text(nodes: Sequence[ast.stmt]) -> list[str]:
        return [line for n in nodes for line in our_lines[n.lineno - 1 : n.end_lineno]]

    top = [node for node in theirs if isinstance(node, _IMPORTS)]
    start = top[0].lineno - 1 if top else 0
    imports = _missing_imports(ours, theirs)
    future = [node for node in imports if _is_future(node)]
    after_future = max((node.end_lineno or 0 for node in top if _is_future(node)), default=start)
    inserts = [(after_future, text([n for n in imports if n not in future])), (start, text(future))]

    guard, their_guard = _guard(ours), _guard(theirs)
    if guard and their_guard:
        first, last = their_guard.body[0], their_guard.handlers[0].body[-1]
        inserts.append((first.lineno - 1, text(_missing_imports(guard.body, their_guard.body))))
        inserts.append(
            (
                last.end_lineno or 0,
                text(_missing(guard.handlers[0].body, their_guard.handlers[0].body)),
            )
        )
    elif guard:
        inserts.append(((top[-1].end_lineno or 0) if top else 0, ["", *text([guard])]))
    for position, new in sorted(inserts, key=lambda insert: -insert[0]):
        lines[position:position] = new

    head = [node for node in ours if isinstance(node, _IMPORTS) or node is guard]
    rest = re.sub(f"({_GONE}\n+)+", "", "\n".join(our_lines[head[-1].end_lineno :])).lstrip("\n")
    merged = "\n".join([*lines, "", "", rest])
    # An owner who keeps the imports in another order may have a reason.
    return _fix(merged, module, "I001") if _fix(existing, module, "I001") == existing else merged


def _missing_imports(ours: Sequence[ast.stmt], theirs: Sequence[ast.stmt]) -> list[ast.stmt]:
    return [node for node in _missing(ours, theirs) if isinstance(node, _IMPORTS)]


def _missing(ours: Sequence[ast.stmt], theirs: Sequence[ast.stmt]) -> list[ast.stmt]:
    present = set(map(ast.dump, theirs))
    return [node for node in ours if ast.dump(node) not in present]


def _refuse_shadowing(ours: Sequence[ast.stmt], theirs: Sequence[ast.stmt]) -> None:
    """A new class must not take a name that is in use, nor an import that of the owner's code."""
    taken = _defined(ours) & (_defined(theirs) | _imported(theirs) | _imported(ours))
    names = [n.name for n in ours if isinstance(n, ast.ClassDef | ast.FunctionDef)]
    taken |= {name for name in names if names.count(name) > 1}
    if clashes := taken | (_imported(ours) & _defined(theirs)):
        raise UsageError(
            f"The name {min(clashes)} would mean two things in layers.py.",
            "Choose another name for the kernel, or rename yours.",
        )


def _defined(body: Sequence[ast.stmt]) -> set[str]:
    targets = [target for node in body if isinstance(node, ast.Assign) for target in node.targets]
    constants = {target.id for target in targets if isinstance(target, ast.Name)}
    return constants | {n.name for n in body if isinstance(n, ast.ClassDef | ast.FunctionDef)}


def _imported(body: Sequence[ast.stmt]) -> set[str]:
    statements = [*body, *(guard.body if (guard := _guard(body)) else ())]
    return {a.asname or a.name for n in statements if isinstance(n, _IMPORTS) for a in n.names}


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
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise UsageError(
            f"The generated code isn't valid Python ({done.stderr.strip()}).",
            "If one of your names is the cause, choose another.",
        )
    return done.stdout
