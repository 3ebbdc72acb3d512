"""Adding kernels to a card's snippet. Every line that its owner wrote there stays."""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.card import (
    Use,
    entry_lines,
    find_mapping,
    find_snippet,
    quoted,
    read_uses,
    registration_lines,
    with_repo,
    with_snippet,
    write_plain_snippet,
    write_snippet,
)
from .markdown import add_text
from .python import formatted, sorted_imports
from .tree import Settings


def with_uses(
    card: str,
    uses: tuple[Use, ...],
    general: Mapping[str, Any],
    settings: Settings,
    auto_class: str,
    inherited: Sequence[str] = (),
    has_own_code: bool = False,
) -> str:
    """`card`, with those of `uses` that it lacks. `general` is that table of build.toml."""
    placeholder, repo_id, version = _repo_of(general, settings)
    present = read_uses(card)
    if not present:
        code = write_snippet(
            uses,
            repo_id=repo_id,
            version=version,
            model=settings.model,
            auto_class=auto_class,
            inherited=inherited,
            has_own_code=has_own_code,
        )
        return with_snippet(card, formatted(code))

    if repo_id != placeholder and f"{placeholder}:" in str(find_snippet(card)):
        card = with_repo(card, repo_id, version)
    for place, use in enumerate(uses):
        if use not in present:
            code, keys = str(find_snippet(card)), [known.key for known in read_uses(card)]
            later = [keys.index(other.key) for other in uses[place:] if other.key in keys]
            entry = "\n".join(entry_lines(use, *_source_of(code, repo_id, version)))
            code = _with_entry(code, entry, min(later, default=None))
            card = with_snippet(card, _with_registration(code, use))
    return card


def _repo_of(general: Mapping[str, Any], settings: Settings) -> tuple[str, str, int]:
    """What a card names before the first push, what it names now, and the version."""
    placeholder = f"your-name/{settings.name}"
    repo_id = general.get("hub", {}).get("repo-id", placeholder).strip()
    return placeholder, repo_id, general["version"]


def with_plain_use(
    card: str, use: Use, general: Mapping[str, Any], settings: Settings, is_function: bool
) -> str:
    """For a project with no model: each kernel gets a snippet of its own under "Use"."""
    _, repo_id, version = _repo_of(general, settings)
    code = write_plain_snippet(use, repo_id=repo_id, version=version, is_function=is_function)
    text = f"```python\n{formatted(code)}```\n"
    if is_function:
        return add_text(card, "Use", f"`{use.layer}` takes the original's arguments:\n\n{text}")
    text = f"For a `model` that is your `{use.key}`, or has some inside:\n\n{text}"
    if ").kernelize(" not in card:
        text += f"\nOr, in one line:\n\n```python\n{_one_line(repo_id, version)}```\n"
    return add_text(card, "Use", text)


def with_export(source: str, use: Use, is_function: bool) -> str:
    """The `__init__.py` of a package with no model, with one more function or layer."""
    name = "__all__" if is_function else "KERNELS"
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            start, end = _span(source, node)
            old = ast.literal_eval(node.value)
            new = sorted([*old, use.layer]) if is_function else {**old, use.key: use.layer}
            source = source[:start] + formatted(f"{name} = {new!r}").rstrip() + source[end:]
    if not is_function:
        return source
    last = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)][-1]
    end = _span(source, last)[1]
    return sorted_imports(f"{source[:end]}\nfrom .layers import {use.layer}{source[end:]}")


def _one_line(repo_id: str, version: int) -> str:
    return formatted(
        "from kernels import get_kernel\n\n"
        f"get_kernel({quoted(repo_id)}, version={version}, trust_remote_code=True).kernelize(model)"
    )


_LOADED = "Or, for a model that is loaded already, such as a trainer's or a `SentenceTransformer`:"


def with_one_line(card: str, *, is_first: bool, moves: bool) -> str:
    """The card shows `kernelize` after its snippet, until a kernel that `moves` weights joins."""
    if moves:
        return re.sub(rf"\n{re.escape(_LOADED)}\n\n```python\n[^`]*```\n", "", card)
    if not is_first:
        return card
    code = str(find_snippet(card))
    line = _one_line(*_source_of(code, "", 1))
    return card.replace(f"{code}```\n", f"{code}```\n\n{_LOADED}\n\n```python\n{line}```\n", 1)


def with_kernels_table(source: str, uses: Sequence[Use]) -> str:
    """The package's `__init__.py`, with `uses` as its `KERNELS`."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "KERNELS":
            start, end = _span(source, node)
            table = {use.key: use.layer for use in uses}
            return source[:start] + formatted(f"KERNELS = {table!r}").rstrip() + source[end:]
    return source


def _source_of(code: str, repo_id: str, version: int) -> tuple[str, int]:
    """All kernels of a project come from one build, so a new entry follows the first one."""
    first = ast.unparse(find_mapping(ast.parse(code))[1].values[0])
    repo, number = re.search(r"'([^':]+):\w+'", first), re.search(r"'version': (\d+)", first)
    return repo[1] if repo else repo_id, int(number[1]) if number else version


def _with_entry(code: str, entry: str, before: int | None) -> str:
    """Insert `entry` before the mapping's entry with that index, or else at its end."""
    _, mapping = find_mapping(ast.parse(code))
    keys: list[Any] = mapping.keys
    if before is None:
        position = _span(code, mapping)[1] - 1
        last = _span(code, mapping.values[-1])[1]
        if "," not in re.sub("#.*", "", code[last:position]):
            code, position = f"{code[:last]},{code[last:]}", position + 1
    else:
        position = _span(code, keys[before])[0]
    indented = textwrap.indent(entry, " " * keys[0].col_offset)
    head = code[:position]
    line_start = head.rfind("\n") + 1
    if head[line_start:].strip():  # the owner has put the mapping on one line
        return f"{head}\n{indented}\n{code[position:]}"
    if before is not None:  # comments stay with the entry below them
        line_start = len(re.sub(r"(?m)(^[ \t]*#.*\n)+\Z", "", head[:line_start]))
    return f"{code[:line_start]}{indented}\n{code[line_start:]}"


def _with_registration(code: str, use: Use) -> str:
    imports, calls = registration_lines([use])
    if not calls:
        return code
    tree, lines = ast.parse(code), code.split("\n")
    call, _ = find_mapping(tree)
    statement = next(node for node in tree.body if call in ast.walk(node))
    lines.insert(statement.lineno - 1, formatted(calls[0]))
    return "\n".join([*(line for line in imports if line not in lines), *lines])


def _span(code: str, node: Any) -> tuple[int, int]:
    """Where `node` starts and ends in `code`. The parser counts columns in bytes."""
    lines = code.encode().splitlines(keepends=True)

    def offset(line: int, column: int) -> int:
        return len(b"".join([*lines[: line - 1], lines[line - 1][:column]]).decode())

    return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)
