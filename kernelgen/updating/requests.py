"""A kernel's `Request`, as `kernelgen.toml` records it."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import UsageError, suggest
from ..core.project import MANIFEST
from ..plan.chain import find_chain
from ..plan.facts import Facts, NoModel
from ..plan.spec import Request

# The keys of a `request`, with their defaults. They are part of the format: they stay as they are,
# whatever becomes of `Request`.
_KEYS: dict[str, Any] = {
    "name": None,
    "replaces": None,
    "chain": None,
    "renames": {},
    "merges": {},
    "stateless": False,
    "keep_projections": False,
    "stock_names": False,
    "quantized": (),
}


def record(request: Request) -> dict[str, Any]:
    """The fields that differ from their defaults. A chain is recorded as its modules' paths."""
    values = {key: getattr(request, key) for key in _KEYS}
    if chain := request.chain:
        values["chain"] = [f"{chain.parent}.{name}" for name in chain.names]
    recorded = {key: value for key, value in values.items() if value != _KEYS[key]}
    return recorded | (request.original.origin.record() if request.original else {})


def restore(recorded: Mapping[str, Any], facts: Facts) -> Request:
    values = {key: _as_typed(value) for key, value in recorded.items()}
    if isinstance(facts, NoModel):
        return Request(name=values.get("name"), original=facts.source.kept(values))
    for key, value in values.items():
        if key not in _KEYS:
            raise UsageError(f"{MANIFEST} has an unknown key `{key}`.", suggest(key, _KEYS))
        if key == "chain":
            fits = isinstance(value, tuple) and len(value) > 1 and set(map(type, value)) == {str}
        elif key == "quantized":
            fits = isinstance(value, tuple) and set(map(type, value)) <= {str}
        else:
            fits = isinstance(value, str if _KEYS[key] is None else type(_KEYS[key]))
        if not fits:
            raise UsageError(f"{MANIFEST}: `{key}` can't be {recorded[key]!r}.", "Restore it.")
    if "chain" in values:
        values["chain"] = find_chain(facts, *siblings(values["chain"]))
    return Request(**values)


def siblings(paths: tuple[str, ...]) -> tuple[str, list[str]]:
    """The parent of the modules at `paths`, and their names in it."""
    return paths[0].rpartition(".")[0], [path.rpartition(".")[2] for path in paths]


def _as_typed(value: Any) -> Any:
    """As the commands pass it: with tuples for lists, and no stray spaces."""
    if isinstance(value, Mapping):
        return {key: _as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_as_typed, value))
    return value.strip() if isinstance(value, str) else value
