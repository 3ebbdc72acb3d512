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
_REPOSITORY = re.compile(
    r"""(\b(?:LayerRepository|get_kernel)\(\s*)["'](?P<repo>[^"']+)["']([^()]*?\bversion=)\d+"""
)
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
    try:
        if code is None:
            return tuple(use for code in plain_snippets(card) for use in _plain_uses(code))
        tree = ast.parse(code)
        registered = _registered_classes(tree)
        return tuple(
            Use(_checked(key), _layer_of(value), registered.get(key))
            for key, value in ast.literal_eval(find_mapping(tree)[1]).items()
        )
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError) as error:
        if code is None:
            raise UsageError(
                f"A snippet on the card can't be read: {error}", "Restore it."
            ) from None
        raise UsageError(
            f"The card's KernelConfig snippet can't be read: {error}",
            'Write its mapping as a literal: KernelConfig({"RMSNorm": "owner/repo:Layer"})',
        ) from None


def plain_snippets(card: str) -> list[str]:
    """On a card that `--from` wrote, the code that loads each kernel without Transformers."""
    if find_snippet(card) or not re.search(r"^- kernelgen$", card, re.M):
        return []
    loads = [
        (b[1], load) for b in _PYTHON_BLOCK.finditer(card) if (load := _REPOSITORY.search(b[1]))
    ]
    # The card's owner may show other people's kernels further down.
    return [code for code, load in loads if load["repo"] == loads[0][1]["repo"]]


def _plain_uses(code: str) -> list[Use]:
    """`{"Class": {device: LayerRepository(...)}}`, and `name = get_kernel(...).name`."""
    uses = []
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Assign(value=ast.Attribute(value=ast.Call() as call, attr=name)):
                uses += [Use(name, name)] * (call in _calls(call, "get_kernel"))
            case ast.Dict(keys=keys, values=values):
                for key, value in zip(keys, values, strict=True):
                    if key and isinstance(value, ast.Dict):
                        given = [k for c in _calls(value, "LayerRepository") for k in c.keywords]
                        names = [k.value for k in given if k.arg == "layer_name"]
                        uses += [Use(*map(ast.literal_eval, (key, name))) for name in names[:1]]
    return uses


def write_plain_snippet(use: Use, *, repo_id: str, version: int, is_function: bool) -> str:
    """The code that loads one kernel through the `kernels` library alone."""
    source = f"{quoted(repo_id)}, version={version}, trust_remote_code=True"
    if is_function:
        return f"from kernels import get_kernel\n\n{use.layer} = get_kernel({source}).{use.layer}\n"
    repository = f"LayerRepository({source}, layer_name={quoted(use.layer)})"
    return f"""from kernels import LayerRepository, Mode, kernelize, {_REGISTER}, use_kernel_mapping

{_REGISTER}({use.key}, {quoted(use.key)})
mapping = {{{quoted(use.key)}: {{"cuda": {repository}}}}}
with use_kernel_mapping(mapping):
    kernelize(model, mode=Mode.TRAINING, device="cuda")  # this mode serves eval() too
"""


def runs_own_code(card: str) -> bool:
    """Whether the snippet loads its model with that model's own code."""
    return bool(
        re.search(r"from_pretrained\([^()]*trust_remote_code=True", find_snippet(card) or "")
    )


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
    has_own_code: bool = False,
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
        *["    trust_remote_code=True,  # runs the model's own code"] * has_own_code,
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

    def here(found: re.Match[str]) -> str:
        return f"{found[1]}{quoted(repo_id)}{found.groups()[-1]}{version}"

    if code is None:
        for plain in plain_snippets(card):
            card = card.replace(plain, _REPOSITORY.sub(here, plain))
        return card
    layers = "|".join(re.escape(use.layer) for use in read_uses(card))
    pointed = re.sub(rf"""(?<=["'])[\w.-]+/[\w.-]+(?=:(?:{layers})["'])""", repo_id, code)
    pointed = re.sub(r"""(["']version["']\s*:\s*)\d+""", rf"\g<1>{version}", pointed)
    card = with_snippet(card, pointed)
    return _ONE_LINE.sub(here, card)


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
