"""The package imports its own files relatively, and nothing that a user might not have."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from kernels import Metadata

from ..harness.subject import Subject
from ..harness.verdict import Skipped, fail_on
from ..places import source_name

# Transformers is allowed here: the `standalone` check proves that the package imports without it.
_ALWAYS_THERE = {"torch", "triton", "typing_extensions", "kernels", "packaging", "transformers"}
_IMPORTED_AS = {"nvidia-cutlass-dsl": ["cutlass", "cuda"]}
_CATCHES_IMPORT_ERROR = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def run(subject: Subject) -> str:
    variants = [Metadata.read_from_file(variant / "metadata.json") for variant in subject.variants]
    metadata, needs = variants[0], {name for each in variants for name in each.python_depends}
    declared = {each for name in needs for each in _IMPORTED_AS.get(name, [name.replace("-", "_")])}
    allowed = sys.stdlib_module_names | _ALWAYS_THERE | declared
    problems, optional = [], set()
    for file, tree in subject.sources:
        for line, name, guarded in _absolute_imports(tree):
            if name == metadata.name.python_name:
                problems.append(f"{file}:{line} imports its own package by name.")
            elif name == "kernelgen" or not (name in allowed or guarded):
                if subject.package.is_builders and not _runs_on_load(subject, file, tree, line):
                    optional.add(name)
                else:
                    problems.append(f"{file}:{line} imports {name}, which a user may not have.")
    fail_on(problems, "an absolute import. Write `from . import x`, or guard it with try/except.")
    if optional:
        names = ", ".join(sorted(optional))
        raise Skipped(f"Code that doesn't run on loading imports {names}, which a user may lack.")
    return f"{len(subject.sources)} files import only each other and what every user has."


def _runs_on_load(subject: Subject, file: str, tree: ast.Module, line: int) -> bool:
    """Vendored libraries import their optional back ends late, or in files that nothing loads."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    if any(node.lineno <= line <= (node.end_lineno or 0) for node in functions):
        return False
    own = f"{subject.module.__name__}."
    loaded = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(own)]
    paths = filter(None, (getattr(module, "__file__", None) for module in loaded))
    return file in {source_name(subject.package, Path(path)) for path in paths}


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
