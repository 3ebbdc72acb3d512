"""The package imports its own files relatively, and nothing that a user might not have."""

import ast
import sys
from collections.abc import Iterator

from kernels import Metadata

from ..harness.subject import Subject
from ..harness.verdict import fail_on

# `standalone` proves that Transformers is needed only once Transformers is the caller.
_ALWAYS_THERE = {"torch", "triton", "typing_extensions", "kernels", "transformers"}
_IMPORTED_AS = {"nvidia-cutlass-dsl": "cutlass"}
_CATCHES_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def run(subject: Subject) -> str:
    metadata = Metadata.read_from_file(subject.variants[0] / "metadata.json")
    declared = {_IMPORTED_AS.get(name, name.replace("-", "_")) for name in metadata.python_depends}
    allowed = sys.stdlib_module_names | _ALWAYS_THERE | declared
    problems = []
    for file, tree in subject.sources:
        for line, name, guarded in _absolute_imports(tree):
            if name == metadata.name.python_name:
                problems.append(f"{file}:{line} imports its own package by name.")
            elif name == "kernelgen" or not (name in allowed or guarded):
                problems.append(f"{file}:{line} imports {name}, which a user may not have.")
    fail_on(problems, "an absolute import. Write `from . import x`, or guard it with try/except.")
    return f"{len(subject.sources)} files import only each other and what every user has."


def _absolute_imports(node: ast.AST, guarded: bool = False) -> Iterator[tuple[int, str, bool]]:
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name.partition(".")[0], guarded) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield node.lineno, str(node.module).partition(".")[0], guarded
    for child in ast.iter_child_nodes(node):
        yield from _absolute_imports(child, guarded or _guards(node, child))


def _guards(node: ast.AST, child: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return child in node.body and ast.unparse(node.test).endswith("TYPE_CHECKING")
    if isinstance(node, ast.Try) and child in node.body:
        caught = " ".join(ast.unparse(h.type) if h.type else "Exception" for h in node.handlers)
        return any(name in caught for name in _CATCHES_IMPORT_ERROR)
    return False
