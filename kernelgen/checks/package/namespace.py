"""Ops are registered under the build's own namespace, so that two versions can share a process."""

import ast
import re

from ..harness.subject import Subject
from ..harness.verdict import fail_on

_REGISTERS = re.compile(r"(.*\.)?(custom_op|triton_op|Library)|(torch\.)?library\.define")


def run(subject: Subject) -> str:
    problems = []
    for file, tree in subject.sources:
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            if call.args and _REGISTERS.fullmatch(ast.unparse(call.func)):
                fixed = _fixed_start(call.args[0], tree)
                is_library = ast.unparse(call.func).endswith("Library")
                if "::" in fixed or (is_library and fixed and "DEF" in ast.unparse(call)):
                    name = fixed.partition("::")[0]
                    problems.append(f"{file}:{call.lineno} uses the fixed namespace {name!r}.")
    fail_on(
        problems,
        "an op's name is written out, so the version loaded last would replace the other's code. "
        "Use add_op_namespace_prefix from `._ops`.",
    )
    return "No op has a fixed namespace."


def _fixed_start(node: ast.AST, tree: ast.Module) -> str:
    """The literal text that the string `node` starts with, if the source shows one."""
    if isinstance(node, ast.Name):
        for statement in tree.body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == node.id:
                node = statement.value
                break
    if isinstance(node, ast.JoinedStr) and node.values:
        node = node.values[0]
    elif isinstance(node, ast.BinOp):
        node = node.left
    return str(node.value) if isinstance(node, ast.Constant) else ""
