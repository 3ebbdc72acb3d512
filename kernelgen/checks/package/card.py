"""The card's snippet would work if it were pasted. Every model check loads with its mapping."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from transformers.utils.kernel_config import KERNELS_SUPPORTED_DEVICE_TYPES

from ...core.card import find_snippet
from ...model.hub_defaults import default_repos
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped, fail_on

_TRUSTED_OWNER = "kernels-community/"
_ARGUMENTS = {"kernel_mapping": None, "use_local_kernel": "False", "inherit_mapping": "True"}
_OPTIONS = {"version": int, "revision": str, "trust_remote_code": bool}
_A_MAPPING = re.compile(r"""KernelConfig\([^`]*?["'][\w.-]+/[\w.-]+:\w+["']""")


def run(subject: Subject) -> str:
    code = find_snippet(subject.package.card)
    if code is None:
        if not subject.package.generated:
            raise Skipped("The card shows no KernelConfig.")
        raise Failed("CARD.md shows no KernelConfig.", "the snippet was removed. Restore it.")
    is_project = subject.package.generated
    inherited = default_repos(subject.skeleton.model)
    problems = snippet_problems(subject.package.card, code, is_project, is_hybrid=bool(inherited))
    fail_on(problems, "an edit of the snippet in the card.")
    loads = f"The snippet loads {', '.join(use.layer for use in subject.layers)}"
    if not inherited:
        return f"{loads}."
    repos = " and ".join(inherited)
    if re.search(r"inherit_mapping\s*=\s*False", code):
        raise Skipped(
            f"{loads}, but inherit_mapping=False turns off {repos}, so the model can be slower "
            "than stock. Set it to True, as `kernelgen update` does."
        )
    return f"{loads}, and keeps {repos}, which aren't checked."


def snippet_problems(card: str, code: str, is_project: bool, is_hybrid: bool = False) -> list[str]:
    """A project's card may say only what the checks prove, and what a push can publish."""
    tree = ast.parse(code)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    config = next(call for call in calls if ast.unparse(call.func).endswith("KernelConfig"))
    given = dict(zip(_ARGUMENTS, config.args, strict=False))
    given |= {keyword.arg or "**": keyword.value for keyword in config.keywords}
    values = ast.literal_eval(given["kernel_mapping"]).values()
    entries = [_entry(value) for value in values]
    arguments = _ARGUMENTS | {name: ast.unparse(node) for name, node in given.items()}

    problems = [f"KernelConfig has no argument {name}." for name in given if name not in _ARGUMENTS]
    if arguments["use_local_kernel"] != "False":
        problems.append("With use_local_kernel, the snippet wouldn't load the published kernel.")
    problems += [problem for value in values for problem in _device_problems(value)]
    problems += [problem for entry in entries for problem in _problems(*entry)]
    if is_project:
        if arguments["inherit_mapping"] != "False" and not is_hybrid:
            problems.append("Without inherit_mapping=False, it loads unchecked kernels too.")
        if any("revision" in options for _, options in entries):
            problems.append("The snippet names a revision, and a push publishes a version.")
        if len(_A_MAPPING.findall(card)) > 1:
            problems.append("The card has a second KernelConfig, which nothing checks or updates.")
    if len({target.partition(":")[0] for target, _ in entries}) > 1:
        problems.append("The entries name different repos.")
    loads = [{k.arg: ast.unparse(k.value) for k in call.keywords} for call in calls]
    if not any("kernel_config" in kw and kw.get("use_kernels") != "False" for kw in loads):
        problems.append("The snippet never loads a model with kernel_config= and use_kernels=True.")
    problems += [f"The snippet uses {name} without importing it." for name in _undefined(tree)]
    return problems


def _device_problems(value: Any) -> Iterator[str]:
    devices = list(value) if isinstance(value, dict) else []
    if len(devices) > 1:
        yield f"Transformers takes one device for an entry, not {' and '.join(map(str, devices))}."
    for device in devices:
        if device not in KERNELS_SUPPORTED_DEVICE_TYPES:
            yield f"Transformers has no kernels for the device {device!r}."


def _entry(value: Any) -> tuple[str, dict[str, Any]]:
    value = next(iter(value.values())) if isinstance(value, dict) else value
    return (value, {"version": 1}) if isinstance(value, str) else value


def _problems(target: str, options: dict[str, Any]) -> Iterator[str]:
    if target.count("/") != 1 or target.count(":") != 1:
        yield f'{target!r} isn\'t of the form "owner/repo:Layer".'
    for name, value in options.items():
        if name not in _OPTIONS:
            yield f"{target} has the option {name!r}, which Transformers ignores."
        elif type(value) is not _OPTIONS[name]:
            yield f"The {name} of {target} must be of type {_OPTIONS[name].__name__}."
    if ("version" in options) == ("revision" in options):
        yield f"{target} needs a version or a revision, and not both."
    if options.get("trust_remote_code") is not True and not target.startswith(_TRUSTED_OWNER):
        yield f'{target} needs "trust_remote_code": True, or the loader refuses it.'


def _undefined(tree: ast.Module) -> list[str]:
    """The names that loading needs and the snippet doesn't import. Others may be the reader's."""
    nodes = list(ast.walk(tree))
    imported = {(n.asname or n.name) for n in nodes if isinstance(n, ast.alias)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    needed = ("KernelConfig", "AutoModel", "replace_kernel_forward_from_hub")
    return sorted(name for name in used - imported if name.startswith(needed))
