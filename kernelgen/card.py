"""The snippet in a card. Its `KernelConfig` mapping is the one that every command loads with."""

import ast
import json
import re
from dataclasses import dataclass

from .errors import UsageError

# A class name (a regex, when the kernel has a Layout), or a fusion's (class, path) pairs.
Key = str | tuple[tuple[str, str], ...]

_PYTHON_BLOCK = re.compile(r"^```[ \t]*py(?:thon)?[ \t]*\n(.*?)^```", re.S | re.M | re.I)
_REGISTER = "replace_kernel_forward_from_hub"


@dataclass(frozen=True)
class Use:
    """One entry of the mapping: `layer` in `layers.py` replaces what `key` names."""

    key: Key
    layer: str
    # The dotted class that has to be registered as `key` first, such as "torch.nn.LayerNorm".
    register: str | None = None


def find_snippet(card: str) -> str | None:
    return next((code for code in _PYTHON_BLOCK.findall(card) if "KernelConfig(" in code), None)


def read_uses(card: str) -> tuple[Use, ...]:
    """The mapping that `card` shows, read without running it. Empty when it shows none."""
    code = find_snippet(card)
    if code is None:
        return ()
    try:
        tree = ast.parse(code)
        registered = _registered_classes(tree)
        call = _calls(tree, "KernelConfig")[0]
        given = [*call.args, *(k.value for k in call.keywords if k.arg == "kernel_mapping")]
        return tuple(
            Use(_checked(key), _layer_of(value), registered.get(key))
            for key, value in ast.literal_eval(given[0]).items()
        )
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(
            f"The card's KernelConfig snippet can't be read: {error}",
            'Write its mapping as a literal: KernelConfig({"RMSNorm": "owner/repo:Layer"})',
        ) from None


def parse_use(text: str) -> Use:
    """`KEY=Class`, where KEY is a class name, or `CLASS:PATH` selectors joined by commas."""
    key, _, layer = (part.strip() for part in text.rpartition("="))
    pairs = [[word.strip() for word in part.split(":")] for part in key.split(",")]
    if key and layer.isidentifier():
        if len(pairs) == len(pairs[0]) == 1:
            return Use(key, layer)
        if all(len(pair) == 2 and pair[1] for pair in pairs):
            return Use(tuple((name, path) for name, path in pairs), layer)
    raise UsageError(
        f"Can't read --use {text!r}.",
        "Write RMSNorm=MyNorm, or "
        "'RMSNorm:model.layers.*.post_attention_layernorm,MLP:model.layers.*.mlp=MyFusion'.",
    )


def write_snippet(
    uses: tuple[Use, ...], *, repo_id: str, version: int, model: str, auto_class: str
) -> str:
    """The code that loads `model` with these kernels, through stock Transformers alone."""
    lines = [f"from transformers import {auto_class}, KernelConfig"]
    if registered := [use for use in uses if use.register]:
        modules = sorted({str(use.register).rpartition(".")[0] for use in registered})
        lines[:0] = [*(f"import {name}" for name in modules), f"from kernels import {_REGISTER}"]
        lines += ["", *(f"{_REGISTER}({use.register}, {quoted(use.key)})" for use in registered)]
    lines += ["", "kernel_config = KernelConfig(", "    {"]
    for use in uses:
        if isinstance(use.key, str):
            lines.append(f"        {quoted(use.key)}: (")
        else:
            pairs = [f"            ({quoted(name)}, {quoted(path)})," for name, path in use.key]
            lines += ["        (", *pairs, "        ): ("]
        lines += [
            f"            {quoted(f'{repo_id}:{use.layer}')},",
            f'            {{"version": {version}, "trust_remote_code": True}},',
            "        ),",
        ]
    lines += [
        "    },",
        "    inherit_mapping=False,",
        ")",
        f"model = {auto_class}.from_pretrained(",
        f"    {quoted(model)},",
        "    use_kernels=True,",
        "    kernel_config=kernel_config,",
        '    device_map="cuda",',
        ")",
    ]
    return "\n".join(lines) + "\n"


def with_repo(card: str, repo_id: str, version: int) -> str:
    """`card` with its snippet pointing at this repo and version, and nothing else changed."""
    code = find_snippet(card)
    if code is None:
        return card
    layers = "|".join(re.escape(use.layer) for use in read_uses(card))
    pointed = re.sub(rf"""(?<=["'])[\w.-]+/[\w.-]+(?=:(?:{layers})["'])""", repo_id, code)
    pointed = re.sub(r"""(["']version["']\s*:\s*)\d+""", rf"\g<1>{version}", pointed)
    return card.replace(code, pointed, 1)


def quoted(text: object) -> str:
    """A string literal that means the same in Python, TOML and YAML."""
    literal = json.dumps(text, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", lambda m: f"\\u{ord(m[0]):04x}", literal)


def _calls(tree: ast.AST, name: str) -> list[ast.Call]:
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name
    ]


def _registered_classes(tree: ast.AST) -> dict[Key, str]:
    """Layer name to dotted class, for each registration, with the snippet's imports undone."""
    imported: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            imported |= {a.asname: a.name for a in node.names if a.asname}
    classes = {}
    for call in _calls(tree, _REGISTER):
        head, dot, rest = ast.unparse(call.args[0]).partition(".")
        classes[ast.literal_eval(call.args[1])] = imported.get(head, head) + dot + rest
    return classes


def _checked(key: Key) -> Key:
    return key if isinstance(key, str) else tuple((str(name), str(path)) for name, path in key)


def _layer_of(value: object) -> str:
    if isinstance(value, dict):  # by device
        value = next(iter(value.values()))
    if isinstance(value, tuple):
        value = value[0]
    if not isinstance(value, str) or ":" not in value:
        raise ValueError(f'{value!r} is not "owner/repo:Layer"')
    return value.rpartition(":")[2]
