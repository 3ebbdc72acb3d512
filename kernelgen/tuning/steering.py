"""Answering a loaded package's rules, in place of its table. This changes the package for good."""

import functools
import gc
import json
import sys
from importlib import import_module
from typing import Any, NamedTuple

from .job import Entry

_CACHE = type(functools.cache(print))
# These folders' caches hold no settings, and some take long to fill.
_LASTING = ("_support.stock", "_support.adoption", "_support.replaced_class", "generation.")


class Site(NamedTuple):
    """A rule, and the arguments of one call to it in JSON."""

    rule: str
    arguments: str


Answers = dict[Site, str | None]  # each in JSON, or None for the rule's own


class Steering:
    def __init__(self, package: str, entries: dict[str, list[Entry]]) -> None:
        self.package = package
        self.decided: Answers = {
            Site(rule, json.dumps(entry["for"])): json.dumps(entry["use"])
            if "use" in entry
            else None
            for rule in entries
            for entry in entries[rule]
        }
        self.candidates: dict[Site, list[str]] = {}  # other than the rule's own answer
        self.asked: dict[Site, None] = {}  # since `give`, in order
        self._answers: Answers = {}
        self._caches: list[Any] = []
        self._modules = 0

        self._tables = import_module(f"{package}._support.card_table")
        vars(self._tables)["look_up"] = self._look_up
        # A direct launch and a tape would each keep the settings of their first call.
        vars(import_module(f"{package}._support.launch"))["_KNOWN_TRITONS"] = ()
        if recorder := sys.modules.get(f"{package}._support.recorder"):
            recorder.Recorder.record = lambda _, call: (call(), None)

    def give(self, answers: Answers) -> None:
        """From now on. Any other call gets the rule's own."""
        self._answers, self.asked = answers, {}
        modules = sum(name.startswith(self.package) for name in list(sys.modules))
        if modules != self._modules:  # some are imported on first use
            gc.unfreeze()
            self._caches = [o for o in gc.get_objects() if type(o) is _CACHE and self._forgets(o)]
            self._modules = modules
        for cache in self._caches:
            cache.cache_clear()

    def _forgets(self, cache: Any) -> bool:
        package, _, module = str(getattr(cache, "__module__", "")).partition(".")
        return package == self.package and not module.startswith(_LASTING)

    def _look_up(self, rule: Any, arguments: dict[str, Any]) -> Any:
        site = Site(rule.name, json.dumps(self._tables.key_of(arguments)))
        by_rule, wanted = rule.decide(**arguments), self._answers.get(site)
        self.asked[site] = None
        if site not in self.candidates:
            others = (self._text(c) for c in rule.candidates(**arguments) if c != by_rule)
            self.candidates[site] = list(dict.fromkeys(others))
        if wanted is None:
            return by_rule
        return next((c for c in rule.candidates(**arguments) if self._text(c) == wanted), by_rule)

    def _text(self, answer: Any) -> str:
        return json.dumps(self._tables.as_json(answer))
