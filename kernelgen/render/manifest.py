"""Writing to `kernelgen.toml`, around any comments of its owner's."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit

from ..core.card import quoted
from ..core.files import decoded, encoded
from ..core.generator import VERSION
from ..core.project import FORMAT, MANIFEST, KernelEntry
from .tree import Settings


def with_generator(manifest: bytes, settings: Settings, kernels: Sequence[KernelEntry]) -> bytes:
    """`manifest` in today's format. `kernels` are those that it lists, with their requests."""
    document = tomlkit.parse(decoded(manifest, MANIFEST))
    document["format"], document["generator"] = FORMAT, VERSION
    for key in ("description", "author"):
        if getattr(settings, key) and key not in document:
            document[key] = tomlkit.value(quoted(getattr(settings, key)))
    for table, entry in zip(document.get("kernel", ()), kernels, strict=True):
        if entry.request and "request" not in table:
            table["request"] = tomlkit.value(_inline(entry.request))
    return encoded(tomlkit.dumps(document), like=manifest)


def with_entry(manifest: bytes, entry: KernelEntry) -> bytes:
    values = {"layer": entry.layer, "recipe": entry.recipe, "request": entry.request}
    lines = "".join(f"{key} = {_inline(value)}\n" for key, value in values.items() if value)
    text = decoded(manifest, MANIFEST).rstrip("\n")
    return encoded(f"{text}\n\n[[kernel]]\n{lines}", like=manifest)


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{tomlkit.key(key).as_string()} = {_inline(v)}" for key, v in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return quoted(value)
