"""Launch settings that `kernelgen tune` has timed on a card, in place of the rules' own.

A card's table is a file in `_tuned/`. With no table, or no entry in it, the rule decides.
"""

import functools
import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional

import torch

from .backend import INTERPRETED

PACKAGE = Path(__file__).parents[1]
TABLES = PACKAGE / "_tuned"
_WITHOUT_KERNELS = ("__init__.py", "_ops.py", "layers.py")

Arguments = dict[str, Any]
Entry = dict[str, Any]  # "for" these arguments, "use" this answer. With no "use", the rule won.


class Rule(NamedTuple):
    name: str
    decide: Callable[..., Any]
    candidates: Callable[..., Iterable[Any]]
    near: Sequence[str]


def tuned(candidates: Callable[..., Iterable[Any]], near: Sequence[str] = ()) -> Callable:
    """Decorates a rule, so that `kernelgen tune` can replace its answer with a faster one.

    `candidates` gets the rule's arguments by name, and lists other answers. Each has to be right,
    and to fit the card, for every call with those arguments. An entry also serves sizes close to
    its own, for the arguments named in `near`. A lookup takes microseconds, so cache the caller.
    """

    def decorate(decide: Callable[..., Any]) -> Callable[..., Any]:
        module = decide.__module__.removeprefix(__name__.rsplit(".", 2)[0] + ".")
        rule = Rule(f"{module}.{decide.__name__}", decide, candidates, near)
        names = decide.__code__.co_varnames

        @functools.wraps(decide)
        def answer(*args: Any, **kwargs: Any) -> Any:
            return look_up(rule, dict(zip(names, args), **kwargs))

        return answer

    return decorate


def every(**choices: Iterable[Any]) -> list[dict[str, Any]]:
    """All the combinations of these settings."""
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


def look_up(rule: Rule, arguments: Arguments) -> Any:
    by_rule = rule.decide(**arguments)
    if not _has_tables():
        return by_rule
    device = arguments.get("device", -1)
    table = _table(device if device >= 0 or INTERPRETED else torch.cuda.current_device())
    entry = _nearest(table.get(rule.name, ()), key_of(arguments), rule.near)
    if entry is None or "use" not in entry:
        return by_rule
    # An entry beat one answer of the rule's, and says nothing of another.
    if rule.decide(**{**arguments, **{name: entry["for"][name] for name in rule.near}}) != by_rule:
        return by_rule
    return next((c for c in rule.candidates(**arguments) if as_json(c) == entry["use"]), by_rule)


def _nearest(entries: Sequence[Entry], key: Arguments, near: Sequence[str]) -> Optional[Entry]:
    """A size may be over half of an entry's. If no entry is as large, a quarter more will do."""

    def distance(entry: Entry) -> float:
        if any(entry["for"].get(name) != key[name] for name in key if name not in near):
            return math.inf
        sizes = [entry["for"].get(name) for name in near]
        ratios = [key[n] / s if type(s) is int and s else 0 for n, s in zip(near, sizes)]
        return sum(math.inf if not 0.5 < r <= 1.25 else 1 - r if r <= 1 else r for r in ratios)

    entry = min(entries, key=distance, default=None)
    return entry if entry and distance(entry) < math.inf else None


def key_of(arguments: Arguments) -> Arguments:
    return {name: as_json(value) for name, value in arguments.items() if name != "device"}


def as_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return as_json(value._asdict())
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return [as_json(item) for item in value]
    return f"{8 * value.itemsize} bits" if isinstance(value, torch.dtype) else value


def card_name(device: int) -> str:
    if INTERPRETED:
        return "Interpreter"
    card = torch.cuda.get_device_properties(device)
    # AMD gives one name to many cards.
    return f"{card.name} {getattr(card, 'gcnArchName', '')}" if torch.version.hip else card.name


def table_path(device: int) -> Path:
    return TABLES / ("-".join(re.findall("[a-z0-9]+", card_name(device).lower())) + ".json")


def code_digest() -> str:
    """A table counts only for the code that it was timed and proved on."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py")):
        if name not in _WITHOUT_KERNELS:
            digest.update((PACKAGE / name).read_text("utf-8-sig").encode())
    return digest.hexdigest()[:16]


def read_table(path: Path) -> dict[str, list[Entry]]:
    """Each rule's entries. A table that is outdated or broken has none."""
    try:
        table = json.loads(path.read_bytes())
        if table["code"] == code_digest():
            rules = table["rules"].items()
            return {name: [{**e, "for": {**e["for"]}} for e in entries] for name, entries in rules}
        problem = "is older than the kernels"
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        problem = "can't be read"
    message = "%s %s, so their default settings are used. `kernelgen tune` renews it."
    logging.getLogger(__name__).warning(message, f"{TABLES.name}/{path.name}", problem)
    return {}


@functools.cache
def _has_tables() -> bool:
    return TABLES.is_dir()


@functools.cache
def _table(device: int) -> dict[str, list[Entry]]:
    return read_table(table_path(device))
