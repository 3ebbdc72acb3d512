"""The code snippet in a card. Every command loads a package with its `KernelConfig` mapping."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import UsageError

# A class name (a regex, when the kernel has a Layout), or a fusion's (class, path) pairs.
Key = str | tuple[tuple[str, str], ...]

_PYTHON_BLOCK = re.compile(r"^```[ \t]*py(?:thon)?[ \t]*\n(.*?)^```", re.S | re.M | re.I)
_ONE_LINE = re.compile(r'(get_kernel\(\s*)"[^"]+"(,\s*version=)\d+(?=[^()]*\)\.kernelize\()')
_REGISTER = "replace_kernel_forward_from_hub"


@dataclass(frozen=True)
class Use:
    """One entry of the mapping: `layer` in `layers.py` replaces what `key` names."""

    key: Key
    layer: str
    # The dotted class that has to be registered as `key` first, such as "torch.nn.LayerNorm".
    register: str | None = None


def find_snippet(card: str) -> str | None:
    block = _snippet_block(card)
    return block[1] if block else None


def with_snippet(card: str, code: str) -> str:
    """`card` with `code` as its snippet. The same text elsewhere on the card stays."""
    block = _snippet_block(card)
    if block is None:
        raise UsageError("CARD.md has no KernelConfig snippet.", "Restore it.")
    return card[: block.start(1)] + code + card[block.end(1) :]


def find_mapping(tree: ast.AST) -> tuple[ast.Call, ast.Dict]:
    """The snippet's `KernelConfig` call, and the mapping that it is given."""
    call = _calls(tree, "KernelConfig")[0]
    given = [*call.args, *(k.value for k in call.keywords if k.arg == "kernel_mapping")]
    if not isinstance(given[0], ast.Dict):
        raise ValueError(f"{ast.unparse(given[0])} isn't a dict")
    return call, given[0]


def read_uses(card: str) -> tuple[Use, ...]:
    """The mapping that `card` shows, read without running it. Empty when it shows none."""
    code = find_snippet(card)
    if code is None:
        return ()
    try:
        tree = ast.parse(code)
        registered = _registered_classes(tree)
        return tuple(
            Use(_checked(key), _layer_of(value), registered.get(key))
            for key, value in ast.literal_eval(find_mapping(tree)[1]).items()
        )
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UsageError(
            f"The card's KernelConfig snippet can't be read: {error}",
            'Write its mapping as a literal: KernelConfig({"RMSNorm": "owner/repo:Layer"})',
        ) from None


def parse_use(text: str) -> Use:
    """`KEY=Class`, where KEY is a class name, or `CLASS:PATH` selectors joined by commas.

    A class that has no layer name is given with its module, and is then registered.
    """
    key, _, layer = (part.strip() for part in text.rpartition("="))
    pairs = [[word.strip() for word in part.split(":")] for part in key.split(",")]
    if key and layer.isidentifier():
        if len(pairs) == len(pairs[0]) == 1:
            is_dotted = key.startswith(("torch.", "transformers."))
            return Use(key.rpartition(".")[2], layer, key) if is_dotted else Use(key, layer)
        if all(len(pair) == 2 and pair[1] for pair in pairs):
            return Use(tuple((name, path) for name, path in pairs), layer)
    raise UsageError(
        f"Can't read --use {text!r}.",
        "Write RMSNorm=MyNorm, or "
        "'RMSNorm:model.layers.*.post_attention_layernorm,MLP:model.layers.*.mlp=MyFusion'.",
    )


def write_snippet(
    uses: tuple[Use, ...],
    *,
    repo_id: str,
    version: int,
    model: str,
    auto_class: str,
    inherited: Sequence[str] = (),
) -> str:
    """The code that loads `model` with these kernels, through stock Transformers alone.

    `inherited` are the repos of Transformers' default kernels that the model must keep.
    """
    inherit = f"True,  # keeps {', '.join(inherited)}" if inherited else "False,"
    lines = [f"from transformers import {auto_class}, KernelConfig"]
    imports, calls = registration_lines(uses)
    lines = [*imports, *lines, *([""] if calls else []), *calls]
    lines += ["", "kernel_config = KernelConfig(", "    {"]
    lines += [f"        {line}" for use in uses for line in entry_lines(use, repo_id, version)]
    lines += [
        "    },",
        f"    inherit_mapping={inherit}",
        ")",
        f"model = {auto_class}.from_pretrained(",
        f"    {quoted(model)},",
        "    use_kernels=True,",
        "    kernel_config=kernel_config,",
        '    device_map="cuda",',
        ")",
    ]
    return "\n".join(lines) + "\n"


def registration_lines(uses: Sequence[Use]) -> tuple[list[str], list[str]]:
    """The imports and the calls that give classes their layer names, where they have none."""
    registered = [use for use in uses if use.register]
    modules = sorted({str(use.register).rpartition(".")[0] for use in registered})
    imports = [*(f"import {name}" for name in modules), f"from kernels import {_REGISTER}"]
    calls = [f"{_REGISTER}({use.register}, {quoted(use.key)})" for use in registered]
    return imports if calls else [], calls


def entry_lines(use: Use, repo_id: str, version: int) -> list[str]:
    if isinstance(use.key, str):
        key = [f"{quoted(use.key)}: ("]
    else:
        key = ["(", *(f"    ({quoted(name)}, {quoted(path)})," for name, path in use.key), "): ("]
    return [
        *key,
        f"    {quoted(f'{repo_id}:{use.layer}')},",
        f'    {{"version": {version}, "trust_remote_code": True}},',
        "),",
    ]


def with_repo(card: str, repo_id: str, version: int) -> str:
    """`card` with its snippets pointing at this repo and version, and nothing else changed."""
    code = find_snippet(card)
    if code is None:
        return card
    layers = "|".join(re.escape(use.layer) for use in read_uses(card))
    pointed = re.sub(rf"""(?<=["'])[\w.-]+/[\w.-]+(?=:(?:{layers})["'])""", repo_id, code)
    pointed = re.sub(r"""(["']version["']\s*:\s*)\d+""", rf"\g<1>{version}", pointed)
    card = with_snippet(card, pointed)
    return _ONE_LINE.sub(lambda found: f"{found[1]}{quoted(repo_id)}{found[2]}{version}", card)


def quoted(text: object) -> str:
    """A string literal that means the same in Python, TOML and YAML."""
    literal = json.dumps(text, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ufeff]", lambda m: f"\\u{ord(m[0]):04x}", literal)


def _snippet_block(card: str) -> re.Match[str] | None:
    return next((b for b in _PYTHON_BLOCK.finditer(card) if "KernelConfig(" in b[1]), None)


def _calls(tree: ast.AST, name: str) -> list[ast.Call]:
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name
    ]


def _registered_classes(tree: ast.AST) -> dict[Key, str]:
    """Layer name to dotted class, for each registration. Import aliases are resolved."""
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
