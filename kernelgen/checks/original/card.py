"""The card's snippets would load each of the project's kernels, from one repo."""

import ast

from ...core.card import plain_snippets
from ..harness.subject import Subject
from ..harness.verdict import fail_on

_LOADERS = ("LayerRepository", "get_kernel")


def run(subject: Subject) -> str:
    nodes = [n for code in plain_snippets(subject.package.card) for n in ast.walk(ast.parse(code))]
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(_LOADERS)]
    shown = [use.layer for use in subject.package.uses]
    project = subject.package.project
    layers = [kernel.layer for kernel in project.kernels] if project else []
    problems = [f"No snippet loads {layer}." for layer in layers if layer not in shown]
    if not all("trust_remote_code=True" in ast.unparse(call) for call in calls):
        problems.append("A snippet lacks trust_remote_code=True, so the loader refuses it.")
    fail_on(problems, "an edit of a snippet in the card.")
    return f"The snippets load {', '.join(use.layer for use in subject.layers)}."
