"""The card's snippet would work if it were pasted. Every model check loads with its mapping."""

import ast
from collections.abc import Iterator
from typing import Any

from ...card import find_snippet
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped, fail_on

_TRUSTED_OWNER = "kernels-community/"


def run(subject: Subject) -> str:
    code = find_snippet(subject.package.card)
    if code is None:
        if subject.package.project is None:
            raise Skipped("The card shows no KernelConfig.")
        raise Failed("CARD.md shows no KernelConfig.", "the snippet was removed. Restore it.")
    tree = ast.parse(code)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    config = next(call for call in calls if ast.unparse(call.func).endswith("KernelConfig"))
    given = [*config.args, *(k.value for k in config.keywords if k.arg == "kernel_mapping")]
    entries = [_entry(value) for value in ast.literal_eval(given[0]).values()]

    problems = [problem for entry in entries for problem in _problems(*entry)]
    if len({target.partition(":")[0] for target, _ in entries}) > 1:
        problems.append("The entries name different repos.")
    loads = [{k.arg: ast.unparse(k.value) for k in call.keywords} for call in calls]
    if not any("kernel_config" in kw and kw.get("use_kernels") != "False" for kw in loads):
        problems.append("The snippet never loads a model with kernel_config= and use_kernels=True.")
    problems += [f"The snippet uses {name} without importing it." for name in _undefined(tree)]
    fail_on(problems, "an edit of the snippet in the card.")
    return f"The snippet loads {', '.join(use.layer for use in subject.layers)}."


def _entry(value: Any) -> tuple[str, dict[str, Any]]:
    value = next(iter(value.values())) if isinstance(value, dict) else value
    return (value, {"version": 1}) if isinstance(value, str) else value


def _problems(target: str, options: dict[str, Any]) -> Iterator[str]:
    if target.count("/") != 1 or target.count(":") != 1:
        yield f'{target!r} isn\'t of the form "owner/repo:Layer".'
    if ("version" in options) == ("revision" in options):
        yield f"{target} needs a version or a revision, and not both."
    if options.get("trust_remote_code") is not True and not target.startswith(_TRUSTED_OWNER):
        yield f'{target} needs "trust_remote_code": True, or the loader refuses it.'


def _undefined(tree: ast.Module) -> list[str]:
    """Among the names that the loading itself needs. A snippet may leave others to the reader."""
    nodes = list(ast.walk(tree))
    imported = {(n.asname or n.name) for n in nodes if isinstance(n, ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    needed = ("KernelConfig", "AutoModel", "replace_kernel_forward_from_hub")
    return sorted(name for name in used - imported if name.startswith(needed))
