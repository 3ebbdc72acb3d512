"""Every kernel that a package ships, read from its files."""

import ast
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...builder.toolchain import run
from ...core.files import Files
from .verdict import Skipped

_MAY_HAVE_ANY = re.compile(rb"\bjit\b|program_id")


class Kernel(NamedTuple):
    name: str
    file: str  # from the package's folder: Python for Triton, or a library for CUDA

    @property
    def is_triton(self) -> bool:
        return self.file.endswith(".py")

    def __str__(self) -> str:
        return f"{self.name} ({self.file})" if self.is_triton else self.name


def triton_kernels(files: Files) -> list[Kernel]:
    """A device function is no kernel: it returns a value, or only Triton code can call it."""
    trees = {file: ast.parse(text) for file, text in files.items() if _MAY_HAVE_ANY.search(text)}
    functions = [(file, node) for file, tree in trees.items() for node in _triton_functions(tree)]
    calls = (call for _, node in functions for call in ast.walk(node) if isinstance(call, ast.Call))
    called = {_last_name(call.func) for call in calls}
    mentioned = {file: _mentioned_on_the_host(tree) for file, tree in trees.items()}
    writers = {"store", "scatter", "program_id", *(node.name for _, node in functions)}

    def may_write(node: ast.AST) -> bool:
        names = map(_last_name, ast.walk(node))
        return any(name in writers or name.startswith("atomic_") for name in names)

    return [
        Kernel(node.name, file)
        for file, node in functions
        if not any(isinstance(inner, ast.Return) and inner.value for inner in ast.walk(node))
        and (node.name in mentioned[file] or (node.name not in called and may_write(node)))
    ]


def _triton_functions(tree: ast.AST) -> Iterator[ast.FunctionDef]:
    """`program_id` gives away one that is compiled by a call, or under another name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            inner = [*ast.walk(node)][1:]
            is_innermost = not any(isinstance(part, ast.FunctionDef) for part in inner)
            asks_for_its_id = is_innermost and "program_id" in map(_last_name, inner)
            if asks_for_its_id or re.search(r"(?<!torch\.)\bjit\b", decorators):
                yield node


def _mentioned_on_the_host(tree: ast.Module) -> set[str]:
    on_device = {inner for node in _triton_functions(tree) for inner in ast.walk(node)}
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in on_device}


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def cuda_kernels(library: Path) -> list[Kernel]:
    """A library registers each kernel by its mangled name, which even a stripped one keeps.

    An `extern "C"` name looks like any string, so it is read from the device code's sections.
    """
    if not (content := library.read_bytes()).startswith(b"\x7fELF"):  # a variant for macOS
        return []
    if not shutil.which("readelf"):
        raise Skipped(f"Not proved: listing the kernels in {library.name} takes readelf.")
    strings = run(["readelf", "--string-dump=.rodata", "--wide", library])
    names = {_bare_name(mangled) for mangled in re.findall(r"_Z(\w+)$", strings, re.M)}
    names |= {name.decode() for name in re.findall(rb"\.nv\.constant0\.(?!_Z)(\w+)", content)}
    return [Kernel(name, library.name) for name in sorted(names - {""})]


def _bare_name(mangled: str) -> str:
    """The last of the names that lead it, each after its length: `N2ns4normI...` gives `norm`.

    A variable on the device is registered too. It has no parameters after its name, and gives "".
    """
    name, is_nested, rest = "", mangled.startswith("N"), mangled.removeprefix("N")
    while (is_nested or not name) and (length := re.match(r"L?(\d+)", rest)):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
    return "" if rest in ("", "E") else name
